"""`tfadam strip`: only the weights, in the same kind of checkpoint."""

from tfadam.checkpoint._edits import edited
from tfadam.checkpoint._edits.edited import Edited
from tfadam.checkpoint._formats.tensorflow import bundle
from tfadam.checkpoint._optimizers.inventory import Topic
from tfadam.checkpoint._read import Contents


def strip(contents: Contents) -> Edited:
    source = contents.source
    if saved_model := bundle.saved_model_of(source.path):
        raise ValueError(
            f"{saved_model.parent} is a SavedModel, whose graph restores every variable, so it cannot be "
            "stripped. Use `tfadam convert` to extract the weights."
        )
    return edited.weights_in_the_same_kind(contents, contents.weights).noting(*note_on_dropped_averages(contents))


def note_on_dropped_averages(contents: Contents) -> list[str]:
    inventory = contents.inventory
    kept_averages = inventory.keeps_averages or any(Topic.AVERAGES in each.unsupported for each in inventory.optimizers)
    are_weights = any(key in contents.weights for key in inventory.averages.values())
    if (kept_averages or inventory.averages) and not are_weights:
        return ["The moving averages of the weights were dropped. `tfadam convert --ema` writes them as the weights."]
    return []
