"""What Keras adds to a SavedModel: the configuration of the model, of its optimizer and of each layer."""

from pathlib import Path

from tfadam._support import json_values
from tfadam.checkpoint._errors import damaged
from tfadam.checkpoint._formats.json_text import parse_object
from tfadam.checkpoint._formats.keras.keras_config import KerasLayer
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._formats.tensorflow import protos
from tfadam.checkpoint._formats.tensorflow.object_graph import ROOT

_NAME = "keras_metadata.pb"


def add_to(source: Source, saved_model: Path) -> None:
    metadata = _metadata_by_node(saved_model)
    root = metadata.get(ROOT, {})
    source.config = json_values.as_object(root.get("model_config"))
    source.training = json_values.as_object(root.get("training_config"))
    source.keras_version = json_values.as_text(root.get("keras_version"))
    source.keras_nodes = {
        node: KerasLayer.parse(each) for node, each in metadata.items() if node != ROOT and "trainable" in each
    }


def _metadata_by_node(saved_model: Path) -> dict[int, json_values.Object]:
    path = saved_model.with_name(_NAME)
    if path.is_file():
        texts = {each.node: each.metadata for each in protos.parse("KerasMetadata", path.read_bytes(), path).objects}
        if not texts:
            raise damaged(path, "it describes nothing")
    else:  # up to TensorFlow 2.4, it is in the SavedModel itself
        path = saved_model
        graphs = protos.parse("SavedModelObjects", path.read_bytes(), path).meta_graphs
        texts = {
            node: each.user_object.metadata for graph in graphs[:1] for node, each in enumerate(graph.objects.nodes)
        }
    return {node: parse_object(text, path) for node, text in texts.items() if text.startswith(b"{")}
