"""Has the server read a job, with the command line's own parser."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from numbers import Number
from pathlib import Path
from typing import Any

from ballast._connection import Connection
from ballast._errors import InvalidArgumentError

_MAX_BYTES = 256 * 1024
# The origin of what is not from a file.
_OVERRIDE = "--set"


class ParsedJob:
    def __init__(
        self,
        connection: Connection,
        *overrides: Mapping[str, Any],
        file: Path | None = None,
        base: Any = None,
    ) -> None:
        """Lays `file`, then each of `overrides`, over the spec `base`."""
        self._file = file
        request: dict[str, Any] = {
            "base": base,
            "overrides": [each for some in overrides for each in assignments(some)],
            "home_folder": os.environb.get(b"HOME"),
        }
        # If it has been deleted, relative paths stay so, and are refused.
        with contextlib.suppress(FileNotFoundError):
            request["current_folder"] = bytes(Path.cwd())
        if file is not None:
            folder = file.absolute().parent.resolve()
            request |= {"file": bytes(file), "file_folder": bytes(folder), "text": _read(file)}
        try:
            parsed = connection.call("ParseJob", **request)
        except InvalidArgumentError as refusal:
            raise InvalidArgumentError(re.sub(f"(?m)^{_OVERRIDE}: ", "", str(refusal))) from None
        self._origins = dict(parsed.origins)
        self.spec = _with_local_folders(parsed)
        #: For CreateSweep.
        self.trials = [
            {"spec": _with_local_folders(each), "settings": each.settings} for each in parsed.trials
        ]

    def locate(self, refusal: InvalidArgumentError) -> InvalidArgumentError:
        """Puts the file and line before each line of the message that begins with a field."""
        lines = []
        for line in str(refusal).split("\n"):
            origin = self._origins.get(re.split("[ :]", line)[0], self._file)
            lines.append(line if origin in (None, _OVERRIDE) else f"{origin}: {line}")
        return InvalidArgumentError("\n".join(lines))


def _with_local_folders(parsed: Any) -> Any:
    """As in transformers, a folder wins over a hub name."""
    for field, path in parsed.local_paths.items():
        section, name = field.split(".")
        if getattr(parsed.spec, section).HasField(name) and os.access(path, os.F_OK):
            setattr(getattr(parsed.spec, section), name, path)
    return parsed.spec


def assignments(overrides: Mapping[str, Any]) -> list[bytes]:
    """As --set takes them."""
    return [_assignment(*each) for each in overrides.items()]


def _read(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(_MAX_BYTES + 1)  # The server refuses the extra byte.
    except OSError as error:
        raise InvalidArgumentError(f"{file}: {error.strerror}.") from error


def _assignment(field: str, value: object) -> bytes:
    text = json.dumps(_plain(value, field), ensure_ascii=False)
    return f"{field}={text}".encode(errors="surrogateescape")


def _plain(value: object, field: str) -> object:
    if isinstance(value, Mapping):
        return {str(key): _plain(item, f"{field}.{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, field) for item in value]
    # By name, since NumPy's is neither Python's bool nor a number.
    if type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if value is None or isinstance(value, Number):
        return None if value is None else str(value)
    raise InvalidArgumentError(
        f"{field} is of type {type(value).__name__}; give text, a path, a number, a bool, a list "
        "or a dict."
    )
