"""The few fields of TensorFlow's protocol buffers that we use.

They live in a private pool, so they cannot clash with TensorFlow's own in the same process.
Fields that are not declared here survive a parse and a rewrite.
"""

import functools
from typing import Any

# message: "type name number, ...", where a star marks a repeated field
_MESSAGES = {
    "Dimension": "int64 size 1",
    "Shape": "*Dimension dim 2",
    "Extent": "int64 start 1, int64 length 2",
    "Slice": "*Extent extent 1",
    "Version": "int32 producer 1",
    "BundleHeader": "int32 shards 1, int32 big_endian 2, Version version 3",
    "BundleEntry": "int32 dtype 1, Shape shape 2, int32 shard 3, int64 offset 4, int64 size 5, fixed32 crc 6, "
    "*Slice slices 7",
    # Packed floats are declared as bytes, which NumPy reads without a copy of each number.
    "Tensor": "int32 dtype 1, bytes content 4, bytes float32 5, bytes float64 6, *int32 int32 7, "
    "*bytes string 8, bytes complex64 9, *int64 int64 10, *bool bool 11, bytes complex128 12, *int32 half 13",
    "V1Tensor": "bytes name 1, Shape shape 2, int32 dtype 3, *Slice slices 4",
    "V1Header": "*V1Tensor tensors 1",
    "V1Piece": "bytes name 1, Tensor tensor 3",
    "V1Record": "V1Header header 1, V1Piece piece 2",
    "Child": "int32 node 1, bytes name 2",
    "Attribute": "bytes name 1, bytes full_name 2, bytes key 3",
    "Slot": "int32 variable 1, bytes name 2, int32 node 3",
    "Object": "*Child children 1, *Attribute attributes 2, *Slot slots 3",
    "ObjectGraph": "*Object nodes 1",
    "Value": "bool flag 5, Tensor tensor 8",
    "NamedValue": "bytes name 1, Value value 2",
    "Node": "bytes name 1, bytes op 2, *bytes inputs 3, *NamedValue attributes 5",
    "Graph": "*Node nodes 1",
    "MetaGraph": "Graph graph 2",
    "SavedModel": "*MetaGraph meta_graphs 2",
    "CheckpointState": "string model_checkpoint_path 1",
}


@functools.cache
def message(name: str) -> Any:
    from google.protobuf import message_factory

    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@functools.cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file = descriptor_pb2.FileDescriptorProto(name="tfadam.proto")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for field in fields.split(", "):
            kind, field_name, number = field.removeprefix("*").split()
            typed = {"type_name": f".{kind}"} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if field.startswith("*") else "LABEL_OPTIONAL"
            declared.field.add(name=field_name, number=int(number), label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


def text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def shape(proto: Any) -> tuple[int, ...]:
    sizes = tuple(dimension.size for dimension in proto.dim)
    if min(sizes, default=0) < 0:
        raise ValueError(f"a tensor has shape {sizes}")
    return sizes


DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string", 8: "complex64",
    9: "int64", 10: "bool", 14: "bfloat16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32",
    23: "uint64",
}  # fmt: skip
