"""Takes a cell as text, a flag or a list, or says why it is none. `name` is for that message."""

import json

from .errors import MAX_ROW, ROW_TOO_LARGE, BadRowError, one_line

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def check_unicode(name: str, text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRowError(
            f"{name} holds {text[error.start]!a}, which is half of a character. Remove it."
        ) from None
    return text


def as_text(name: str, value: object) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW:
            raise BadRowError(ROW_TOO_LARGE)
        return check_unicode(f'"{name}"', value)
    if isinstance(value, list | dict | bytes):
        raise BadRowError(f'"{name}" must be text, but is {show(value)}.')
    return json.dumps(value) if isinstance(value, bool) else str(value)


def flag_in(value: object) -> bool | None:
    return _FLAGS.get(str(float(value) if isinstance(value, float) else value).strip().casefold())


def as_flag(name: str, value: object) -> bool:
    if (flag := flag_in(value)) is None:
        raise BadRowError(
            f'"{name}" is {show(value)}, but all targets weigh the same. Use 1 or true to learn '
            "it, and 0 or false not to."
        )
    return flag


def as_json(name: str, value: object, kind: str = "") -> object:
    """A table's cell holds a list or an object as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRowError(
            f'"{name}" must be {kind}in JSON, but is {show(value)} ({one_line(error)}).'
        ) from None


def as_list(name: str, value: object) -> list[object]:
    value = as_json(name, value, "a list ")
    if not isinstance(value, list):
        raise BadRowError(f'"{name}" must be a list, but is {show(value)}.')
    return value


def show(value: object) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
