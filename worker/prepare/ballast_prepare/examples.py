"""Checks a row's cells and turns them into text, a conversation or ready-made tokens."""

import json
from dataclasses import dataclass

import numpy as np

from .columns import Shape, normal
from .errors import MAX_ROW, ROW_TOO_LARGE, BadRowError, one_line
from .reports import Json
from .token_files import IGNORE, Ids

_INT32_MAX = 2**31 - 1

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}


@dataclass
class Conversation:
    messages: list[Json]
    # The indices of the messages that the loss covers.
    replies: list[int]
    tools: list[object] | None


@dataclass
class Tokens:
    ids: Ids
    labels: Ids | None


Example = str | Conversation | Tokens


def make_example(shape: Shape, cells: Json, vocabulary: int | None) -> Example:
    kind = shape.required[0]
    if kind == "text":
        return _text("text", cells["text"])
    if kind == "input_ids":
        return _tokens(cells, vocabulary)

    context: list[Json] = []
    if kind == "prompt":
        context = _turns("prompt", cells["prompt"], "user")
        rest = _turns("completion", cells["completion"], "assistant")
    elif kind == "instruction":
        context = [{"role": "user", "content": _text("instruction", cells["instruction"])}]
        if (extra := _text("input", cells.get("input", ""))).strip():
            context[0]["input"] = extra
        rest = [{"role": "assistant", "content": _text("output", cells["output"])}]
    else:
        rest = [_message(kind, item) for item in _list(kind, cells[kind])]
    system = _text("system", cells.get("system", ""))
    if system.strip() and not any(turn["role"] == "system" for turn in (context + rest)[:1]):
        context.insert(0, {"role": "system", "content": system})
    replies = [len(context) + index for index, turn in enumerate(rest) if _is_reply(turn)]
    return Conversation(context + rest, replies, _list("tools", cells.get("tools") or []) or None)


def check_unicode(name: str, text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRowError(
            f"{name} holds {text[error.start]!a}, which is half of a character. Remove it."
        ) from None
    return text


def _is_reply(turn: Json) -> bool:
    says_something = bool(turn["content"].strip() or turn.get("tool_calls"))
    return turn["role"] == "assistant" and says_something and turn.get("weight") != 0


def _text(name: str, value: object) -> str:
    if isinstance(value, str):
        if len(value) > MAX_ROW:
            raise BadRowError(ROW_TOO_LARGE)
        return check_unicode(f'"{name}"', value)
    if isinstance(value, list | dict | bytes):
        raise BadRowError(f'"{name}" must be text, but is {_show(value)}.')
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _list(name: str, value: object) -> list[object]:
    if isinstance(value, str):  # How a table's cell holds a list.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadRowError(
                f'"{name}" must be a list in JSON, but is {_show(value)} ({one_line(error)}).'
            ) from None
    if not isinstance(value, list):
        raise BadRowError(f'"{name}" must be a list, but is {_show(value)}.')
    return value


def _turns(name: str, value: object, role: str) -> list[Json]:
    if isinstance(value, list):
        return [_message(name, item) for item in value]
    return [{"role": role, "content": _text(name, value)}]


def _message(name: str, item: object) -> Json:
    if not isinstance(item, dict):
        raise BadRowError(f'each turn of "{name}" must be an object, but one is {_show(item)}.')
    turn = {normal(key): value for key, value in item.items() if value is not None}
    role = turn.pop("role", turn.pop("from", None))
    content = turn.pop("content", turn.pop("value", "" if turn.get("tool_calls") else None))
    if role is None or content is None:
        missing = '"role" (or "from")' if role is None else '"content" (or "value")'
        raise BadRowError(f'a turn of "{name}" has no {missing}.')
    if normal(str(role)) not in _ROLES:
        raise BadRowError(
            f'a turn of "{name}" has the role {_show(role)}. Use system, user, assistant or tool.'
        )
    if isinstance(content, list):
        content = "".join(map(_text_part, content))
    return turn | {"role": _ROLES[normal(str(role))], "content": _text("content", content)}


def _text_part(part: object) -> str:
    if not isinstance(part, dict) or part.get("text") is None:
        raise BadRowError(f'"content" has a part that is not text: {_show(part)}.')
    return _text("content", part["text"])


def _tokens(cells: Json, vocabulary: int | None) -> Tokens:
    ids = _integers("input_ids", cells["input_ids"], vocabulary)
    beside = {
        name: _integers(name, cells[name], vocabulary)
        for name in ("labels", "attention_mask")
        if cells.get(name, "") != ""
    }
    for name, values in beside.items():
        if len(values) != len(ids):
            raise BadRowError(f'"{name}" has {len(values)} values, but "input_ids" has {len(ids)}.')
    # The trainer pads for itself, so padding that came with the row is taken out.
    kept = beside["attention_mask"] != 0 if "attention_mask" in beside else slice(None)
    return Tokens(ids[kept], beside["labels"][kept] if "labels" in beside else None)


def _integers(name: str, cell: object, vocabulary: int | None) -> Ids:
    values = _list(name, cell)
    if len(values) > MAX_ROW:
        raise BadRowError(ROW_TOO_LARGE)
    limit = min(vocabulary or _INT32_MAX, _INT32_MAX)
    for value in values:
        if type(value) is not int:
            raise BadRowError(f'"{name}" holds {_show(value)}, which is not an integer.')
        if value < 0 and (name, value) != ("labels", IGNORE):
            hint = f" Only {IGNORE} marks a label to ignore." if name == "labels" else ""
            raise BadRowError(f'"{name}" holds {value}, which is negative.{hint}')
        if value >= limit:
            raise BadRowError(
                f'"{name}" holds {value}, which is beyond the vocabulary (vocab_size is {limit}).'
            )
    return np.array(values, np.int32)


def _show(value: object) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
