"""The few fields of TensorFlow's protocol buffers that we use.

They live in a private pool, so they cannot clash with TensorFlow's own in the same process.
Fields that are not declared here survive a parse and a rewrite.
"""

import functools
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tfadam._state import Array, Shape
from tfadam.checkpoint._errors import damaged, damaged_if
from tfadam.checkpoint._tensors import numpy_dtype

Message: TypeAlias = Any  # the classes are made at run time

# Each field is written as in a .proto file.
_MESSAGES = {
    "Dimension": ["int64 size = 1"],
    "Shape": ["repeated Dimension dim = 2", "bool unknown_rank = 3"],
    "Extent": ["int64 start = 1", "int64 length = 2"],
    "Slice": ["repeated Extent extent = 1"],
    "Version": ["int32 producer = 1"],
    "BundleHeader": ["int32 shards = 1", "int32 big_endian = 2", "Version version = 3"],
    "BundleEntry": [
        "int32 dtype = 1",
        "Shape shape = 2",
        "int32 shard = 3",
        "int64 offset = 4",
        "int64 size = 5",
        "fixed32 crc = 6",
        "repeated Slice slices = 7",
    ],
    # Packed floats are declared as bytes, which NumPy reads without a copy of each number.
    "Tensor": [
        "int32 dtype = 1",
        "Shape shape = 2",
        "bytes content = 4",
        "bytes float32 = 5",
        "bytes float64 = 6",
        "repeated int32 int32 = 7",
        "repeated bytes string = 8",
        "bytes complex64 = 9",
        "repeated int64 int64 = 10",
        "repeated bool bool = 11",
        "bytes complex128 = 12",
        "repeated int32 half = 13",
    ],
    "V1Tensor": ["bytes name = 1", "Shape shape = 2", "int32 dtype = 3", "repeated Slice slices = 4"],
    "V1Header": ["repeated V1Tensor tensors = 1"],
    "V1Piece": ["bytes name = 1", "Tensor tensor = 3"],
    "V1Record": ["V1Header header = 1", "V1Piece piece = 2"],
    "Child": ["int32 node = 1", "bytes name = 2"],
    "Attribute": ["bytes name = 1", "bytes full_name = 2", "bytes key = 3"],
    "Slot": ["int32 variable = 1", "bytes name = 2", "int32 node = 3"],
    "Object": ["repeated Child children = 1", "repeated Attribute attributes = 2", "repeated Slot slots = 3"],
    "ObjectGraph": ["repeated Object nodes = 1"],
    "Values": ["repeated int64 integers = 3", "repeated Shape shapes = 7"],
    "Value": [
        "Values values = 1",
        "bytes text = 2",
        "int64 integer = 3",
        "float real = 4",
        "bool flag = 5",
        "int32 dtype = 6",
        "Shape shape = 7",
        "Tensor tensor = 8",
    ],
    "NamedValue": ["bytes name = 1", "Value value = 2"],
    "Node": ["bytes name = 1", "bytes op = 2", "repeated bytes inputs = 3", "repeated NamedValue attributes = 5"],
    "Graph": ["repeated Node nodes = 1"],
    "MetaGraph": ["Graph graph = 2"],
    "SavedModel": ["repeated MetaGraph meta_graphs = 2"],
    "KerasObject": ["int32 node = 2", "bytes metadata = 5"],
    "KerasMetadata": ["repeated KerasObject objects = 1"],
    "UserObject": ["bytes metadata = 3"],
    "SavedObject": ["UserObject user_object = 4"],
    "SavedObjectGraph": ["repeated SavedObject nodes = 1"],
    "MetaObjects": ["SavedObjectGraph objects = 7"],
    "SavedModelObjects": ["repeated MetaObjects meta_graphs = 2"],
    "CheckpointState": [
        "string model_checkpoint_path = 1",
        "repeated string all_model_checkpoint_paths = 2",
        "repeated double all_model_checkpoint_timestamps = 3",
        "double last_preserved_timestamp = 4",
    ],
}

DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 8: "complex64",
    9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32",
    23: "uint64",
}  # fmt: skip
QUANTIZED_DTYPES = {11: "int8", 12: "uint8", 13: "int32", 15: "int16", 16: "uint16"}
VARIANT_DTYPE = 21


def new(name: str, **fields: object) -> Message:
    return _message_class(name)(**fields)


def parse(name: str, data: bytes, path: Path) -> Message:
    from google.protobuf.message import DecodeError

    try:
        return _message_class(name).FromString(data)
    except DecodeError as error:
        raise damaged(path, str(error)) from error


@functools.cache
def _message_class(name: str) -> Message:
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@functools.cache
def _pool() -> Message:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="tfadam.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field in fields:
            kind, field_name, _equals, number = field.removeprefix("repeated ").split()
            typed = {"type_name": f".{kind}"} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if field.startswith("repeated ") else "LABEL_OPTIONAL"
            message.field.add(name=field_name, number=int(number), label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def shape(proto: Message, path: Path) -> Shape:
    sizes = tuple(dimension.size for dimension in proto.dim)
    if min(sizes, default=0) < 0:
        raise damaged(path, f"a tensor has shape {sizes}")
    return sizes


def elements(tensor: Message, dtype: str, path: Path) -> Array:
    """Returns the elements of a Tensor message, as a vector."""
    if dtype == "string":
        return np.array(list(tensor.string), object)
    if tensor.content or dtype in ("float32", "float64", "complex64", "complex128"):
        with damaged_if(path, ValueError):
            return np.frombuffer(tensor.content or getattr(tensor, dtype), numpy_dtype(dtype)).copy()
    if dtype in ("float16", "bfloat16"):
        return np.array(tensor.half, np.int32).astype(np.uint16).view(numpy_dtype(dtype))
    field = dtype if dtype in ("int64", "bool") else "int32"
    return np.array(getattr(tensor, field), field).astype(dtype)
