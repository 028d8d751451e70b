"""Reads a job's spec as the command line does, and the tests hold the two together.

Defaults and the checks of values are the server's.
"""

import difflib
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from ballast import _yaml
from ballast._errors import InvalidArgumentError
from ballast._messages import is_map, is_repeated, message_class

_BOOLS = {
    spell(word): meaning
    for meaning, words in ((True, "y yes true on"), (False, "n no false off"))
    for word in words.split()
    for spell in (str.lower, str.upper, str.capitalize)
}
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_PATHS = {"data.train", "data.validation", "checkpoint.resume_from", "workdir"}
_PATHS_OR_HUB_NAMES = {"model.path", "model.adapter", "data.tokenizer"}
_NO_SHELL = (
    "command must be a list, such as [python, train.py, --lr, 1e-4]: no shell splits it. "
    'For a shell, write [bash, -c, "..."].'
)


class SpecReader:
    """Lays files, dicts and overrides over `spec`. Paths become absolute as they are read."""

    def __init__(self, spec: Any = None) -> None:
        self.spec = message_class("JobSpec")() if spec is None else spec
        self._file: Path | None = None
        # Where relative paths start. None for the current folder.
        self._folder: Path | None = None
        # By field, "FILE:LINE: " or nothing.
        self._origins: dict[str, str] = {}
        self._overriding = False

    def read_file(self, path: Path) -> None:
        root = _yaml.read_file(path)
        self._file, self._folder = path, path.absolute().parent.resolve()
        self._read_message(root, "", self.spec)
        if not self.spec.HasField("name"):
            self.spec.name = os.fsencode(path.stem)[:64].decode(errors="replace")

    def read_dict(self, values: Mapping[str, Any]) -> None:
        self._folder = None
        self._read_message(_yaml.from_value(values), "", self.spec)

    def override(self, overrides: Mapping[str, Any]) -> None:
        self._overriding = True
        for path, value in overrides.items():
            for key in reversed(path.split(".")):
                value = {key: value}
            self.read_dict(value)

    def default_workdir(self) -> None:
        """Comes last, since an override may set the command or clear its folder."""
        if self.spec.command and not self.spec.HasField("workdir"):
            self.spec.workdir = str(self._file.parent.resolve() if self._file else Path.cwd())

    def locate(self, refusal: InvalidArgumentError) -> InvalidArgumentError:
        """Puts the file and line before the server's message, which begins with the field."""
        field = re.split("[ :]", str(refusal))[0]
        origin = self._origins.get(field, f"{self._file}: " if self._file else "")
        return InvalidArgumentError(f"{origin}{refusal}")

    def _where(self, node: Node) -> str:
        return f"{self._file}:{node.start_mark.line + 1}: " if node.start_mark else ""

    def _error(self, node: Node, message: str) -> InvalidArgumentError:
        return InvalidArgumentError(self._where(node) + message)

    def _entries(self, node: Node, path: str) -> Iterator[tuple[str, Node, Node]]:
        """Each entry's path, key and value."""
        if not isinstance(node, MappingNode):
            raise self._error(node, f"{path or 'The job'} must be a set of `key: value` lines.")
        seen = set()
        for key, value in node.value:
            name = self._text(key, f"A key in {path or 'the job'}")
            entry = f"{path}.{name}" if path else name
            if name in seen:
                raise self._error(key, f"{entry} is set twice.")
            seen.add(name)
            self._origins[entry] = self._where(key)
            yield entry, key, value

    def _read_message(self, node: Node, path: str, message: Any) -> None:
        fields = message.DESCRIPTOR.fields_by_name
        for entry, key, value in self._entries(node, path):
            if key.value not in fields:
                advice = self._advise(key.value, list(fields))
                raise self._error(key, f"{entry} is not a field. {advice}")
            self._read_field(value, entry, fields[key.value], message)

    def _advise(self, key: str, names: list[str]) -> str:
        elsewhere = [p for p in _paths(self.spec.DESCRIPTOR) if p.rpartition(".")[2] == key]
        near = elsewhere or difflib.get_close_matches(key.lower(), names, n=1, cutoff=0.7)
        return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(names)}."

    def _read_field(self, node: Node, path: str, field: Any, message: Any) -> None:
        target = getattr(message, field.name)
        if _yaml.is_null(node):
            message.ClearField(field.name)
        elif is_map(field):
            for entry, key, value in self._entries(node, path):
                if self._overriding and _yaml.is_null(value):
                    target.pop(key.value, None)
                else:
                    target[key.value] = self._text(value, entry)
        elif field.message_type is not None:
            # A section is merged into, so that an override keeps its neighbours.
            target.SetInParent()
            self._read_message(node, path, target)
        elif path == "command" and isinstance(node, ScalarNode) and set(node.value) & set(" \t\n"):
            raise self._error(node, _NO_SHELL)
        elif is_repeated(field):
            items = node.value if isinstance(node, SequenceNode) else [node]
            target[:] = [self._scalar(item, path, field) for item in items]
        else:
            setattr(message, field.name, self._scalar(node, path, field))

    def _text(self, node: Node, path: str, wants_text: bool = True) -> str:
        if not isinstance(node, ScalarNode) or _yaml.is_null(node):
            advice = " If it is text, quote it." if wants_text else ""
            raise self._error(node, f"{path} must be a single value.{advice}")
        text: str = node.value
        if "\0" in text:
            raise self._error(node, f"{path} holds a NUL character.")
        if re.search("[\ufffd\ud800-\udfff]", text):
            raise self._error(node, f"{path} is not UTF-8 text. Save the file as UTF-8.")
        return text

    def _scalar(self, node: Node, path: str, field: Any) -> str | bool | float:
        wants_text = field.cpp_type == field.CPPTYPE_STRING
        text = self._text(node, path, wants_text)
        if wants_text:
            return _resolve(path, text, self._folder)
        number = _number(text)
        if field.cpp_type == field.CPPTYPE_BOOL:
            if text in _BOOLS:
                return _BOOLS[text]
            wanted = "true or false"
        elif field.cpp_type == field.CPPTYPE_DOUBLE:
            if math.isfinite(number):
                return number
            wanted = "a number such as 0.5 or 2e-5"
        else:
            # In much of the world 1.000 is a thousand.
            grouped = re.fullmatch(r"\d{1,3}\.\d{3}", text)
            if number.is_integer() and abs(number) < 2**31 and not grouped:
                return int(number)
            wanted = "a whole number below 2^31, with no separators"
        raise self._error(node, f'{path} is "{text}"; it must be {wanted}.')


def _number(text: str) -> float:
    """NaN if it is none. YAML's own rules would make 2e-5 a string and 010 octal."""
    try:
        return float(text.replace("_", "").encode())
    except ValueError:
        return math.nan


def _paths(section: Any, prefix: str = "") -> Iterator[str]:
    for field in section.fields:
        yield prefix + field.name
        if field.message_type is not None and not is_map(field):
            yield from _paths(field.message_type, f"{prefix}{field.name}.")


def _resolve(field: str, value: str, folder: Path | None) -> str:
    """Makes `value` absolute if it is a path."""
    may_be_on_hub = field in _PATHS_OR_HUB_NAMES and (field, value) != ("data.tokenizer", "bytes")
    # A bare word is one of the built-in templates, or a slip for one.
    is_template_file = field == "data.template" and ("." in value or "/" in value)
    if not value or not (field in _PATHS or may_be_on_hub or is_template_file):
        return value
    path = Path.home() / value[2:] if value.startswith("~/") else (folder or Path.cwd()) / value
    local = os.path.normpath(path)
    # As in transformers, a folder wins over a hub name.
    on_hub = may_be_on_hub and _HUB_NAME.fullmatch(value) and not os.access(local, os.F_OK)
    return value if on_hub else local
