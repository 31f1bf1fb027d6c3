"""Public functions whose modules load at their first use."""

import importlib
from collections.abc import Callable


def getter(package: str, **module_of: str) -> Callable[[str], object]:
    """Returns a `__getattr__` for the package. Each keyword is a function, with the private module that has it."""

    def get(name: str) -> object:
        if name not in module_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{module_of[name]}"), name)

    return get
