"""JSON in a checkpoint, with the error of a damaged file."""

import json
from pathlib import Path

from tfadam._support.json_values import Object, as_object
from tfadam.checkpoint._errors import damaged, damaged_if


def parse_object(text: object, path: Path) -> Object:
    if not isinstance(text, (str, bytes)):
        raise damaged(path, "a configuration is not text")
    with damaged_if(path, ValueError, RecursionError):
        return as_object(json.loads(text))
