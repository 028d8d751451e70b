"""Turns a job file, or Python values, into YAML nodes. Scalars stay text: the field decides."""

import json
import os
import re
from collections.abc import Mapping
from numbers import Number
from pathlib import Path

import yaml
from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from ballast._errors import InvalidArgumentError

MAX_BYTES = 256 * 1024
# Far beyond any job. libyaml's composer recurses without a limit.
MAX_DEPTH = 32

_SLIPS = {
    r" *\t": "YAML is indented with spaces, and this line has a tab.",
    r" *```": "this is a Markdown fence. Delete it, and the closing one.",
    r" *([^#: ][^:]*:)?\xa0": (
        "this line has a no-break space, as text from a web page may. Type a plain one."
    ),
}
_JSON_ESCAPE = re.compile(r"(\\ud[89ab]..\\u....)|\\.", re.IGNORECASE)


def is_null(node: Node) -> bool:
    plain = isinstance(node, ScalarNode) and not node.style
    return plain and node.value in ("", "~", "null", "Null", "NULL")


def read_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"{path}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise InvalidArgumentError(f"{path} is larger than the limit of {MAX_BYTES >> 10} KiB.")
    # Bytes that are not UTF-8 matter only in a value, where the reader refuses them.
    text = _clean(data.decode("utf-8-sig", errors="replace"), path)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.CBaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InvalidArgumentError(f"{path} is nested too deeply to be a job.")
        documents = [node for node in yaml.compose_all(text, yaml.CBaseLoader) if not is_null(node)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InvalidArgumentError(f"{path}:{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        message = f"{path} holds a control character. Save the file as UTF-8 text."
        raise InvalidArgumentError(message) from None
    if not documents:
        raise InvalidArgumentError(f"{path} is empty.")
    if len(documents) > 1:
        raise InvalidArgumentError(f"{path} holds several YAML documents; a job is one.")
    document: Node = documents[0]
    return document


def _clean(text: str, path: Path) -> str:
    text = re.sub(r"\r\n?", "\n", text)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        pass
    else:
        # A tab can only be white space here. YAML cannot read an emoji escaped as two halves.
        return _JSON_ESCAPE.sub(
            lambda escape: json.loads(f'"{escape[0]}"') if escape[1] else escape[0],
            text.replace("\t", " "),
        )
    lines = [line if line.strip(" \t") else "" for line in text.split("\n")]
    for number, line in enumerate(lines, start=1):
        for pattern, advice in _SLIPS.items():
            if re.match(pattern, line):
                raise InvalidArgumentError(f"{path}:{number}: {advice}")
    return "\n".join(lines)


def from_value(value: object, field: str = "") -> Node:
    """The node that a job file with this value would give."""
    if value is None:
        return ScalarNode("", "null")
    if isinstance(value, Mapping):
        pairs = [
            (from_value(str(key)), from_value(item, f"{field}.{key}".removeprefix(".")))
            for key, item in value.items()
        ]
        return MappingNode("", pairs)
    if isinstance(value, list | tuple):
        return SequenceNode("", [from_value(item, field) for item in value])
    # By name, since NumPy's is neither Python's bool nor a Number.
    if type(value).__name__ in ("bool", "bool_"):
        return ScalarNode("", json.dumps(bool(value)))
    if isinstance(value, str | os.PathLike):
        return ScalarNode("", os.fsdecode(value), style='"')
    if isinstance(value, Number):
        return ScalarNode("", str(value))
    raise InvalidArgumentError(
        f"{field} is of type {type(value).__name__}; give text, a path, a number, a bool, a list "
        "or a dict."
    )
