"""Reading configurations, whose structure their writers were free to choose."""

from typing import Any, TypeAlias

Object: TypeAlias = dict[str, Any]


def as_object(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""


def plain_value(value: object) -> Any:
    """Returns a value without the wrappers that Keras puts around tuples, NumPy arrays and tensors."""
    wrapper = as_object(value)
    if wrapper.get("class_name") in ("__tuple__", "__numpy__", "__tensor__"):
        content = wrapper.get("items", wrapper.get("config"))
        value = content.get("value") if isinstance(content, dict) else content
    return tuple(map(plain_value, value)) if isinstance(value, list) else value
