"""Checks a row's cells and turns them into text, a conversation or ready-made tokens."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np

from .cells import as_flag, as_list, as_text, flag_in, show
from .columns import MASKS, Shape
from .errors import MAX_ROW, ROW_TOO_LARGE, BadRowError
from .reports import Json
from .token_files import IGNORE, Ids
from .turns import history_turns, make_tools, make_turn

_INT32_MAX = 2**31 - 1


@dataclass
class Conversation:
    messages: list[Json]
    # The indices of the messages that the loss covers.
    replies: list[int]
    tools: list[object] | None
    # The column by which the whole row asks not to be learned, if there is one.
    unwanted_by: str = ""
    # The column that should hold the user's words, if it is empty.
    empty_prompt: str = ""


@dataclass
class Tokens:
    ids: Ids
    labels: Ids | None


Example = str | Conversation | Tokens


def make_example(shape: Shape, cells: Json, vocabulary: int | None) -> Example:
    kind = shape.required[0]
    if kind == "text":
        return as_text("text", cells["text"])
    if kind == "input_ids":
        return _tokens(cells, vocabulary)

    # Each turn, and whether it lies in a column whose replies are learned.
    turns = [(turn, True) for turn in history_turns(cells.get("history"))]
    prompt: list[Json] = []
    if kind == "prompt":
        prompt = _turns("prompt", cells["prompt"], "user")
        rest = _turns("completion", cells["completion"], "assistant")
    elif kind == "instruction":
        prompt = _turns("instruction", as_text("instruction", cells["instruction"]), "user")
        if (extra := as_text("input", cells.get("input", ""))).strip():
            prompt[0]["input"] = extra
        rest = _turns("output", as_text("output", cells["output"]), "assistant")
    else:
        rest = [make_turn(kind, item) for item in as_list(kind, cells[kind])]
    turns += [(turn, False) for turn in prompt] + [(turn, True) for turn in rest]
    if (system := as_text("system", cells.get("system", ""))).strip():
        if not turns or turns[0][0]["role"] != "system":
            turns.insert(0, (_turns("system", system, "system")[0], False))
        elif turns[0][0]["content"].strip() != system.strip():
            raise BadRowError('"system" differs from the system turn. Keep one of them.')

    learned = [turn.pop("learned") and learns for turn, learns in turns]
    messages = [turn for turn, _ in turns]
    replies = [index for index, turn in enumerate(messages) if learned[index] and _is_reply(turn)]
    tools = [tool for name in ("tools", "functions") for tool in make_tools(name, cells.get(name))]
    silent = len(shape.required) > 1 and not any(
        t["content"].strip() or "input" in t for t in prompt
    )
    return Conversation(
        messages, replies, tools or None, _unwanted_by(cells), kind if silent else ""
    )


def identity_of(example: Example) -> int:
    """64 bits that equal examples share, whichever files and columns they came in."""
    if isinstance(example, Tokens):
        content = example.ids.tobytes()
    else:
        said = example if isinstance(example, str) else [example.messages, example.tools]
        content = json.dumps(said, sort_keys=True, default=str).encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _unwanted_by(cells: Json) -> str:
    # A label that is no flag is some class or answer, and says nothing of the reply's worth.
    if flag_in(cells.get("label")) is False and "completion" in cells:
        return "label"
    return "" if cells.get("weight", "") == "" or as_flag("weight", cells["weight"]) else "weight"


def _is_reply(turn: Json) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or turn.get("tool_calls"))


def _turns(name: str, value: object, role: str) -> list[Json]:
    items = value if isinstance(value, list) else [{"role": role, "content": as_text(name, value)}]
    return [make_turn(name, item) for item in items]


def _tokens(cells: Json, vocabulary: int | None) -> Tokens:
    ids = _integers("input_ids", cells["input_ids"], vocabulary)
    beside = {
        name: _integers(name, cells[name], vocabulary if name == "labels" else None)
        for name in ("labels", "attention_mask", "position_ids", *MASKS)
        if cells.get(name, "") != ""
    }
    labels = beside.get("labels")
    for name, values in beside.items():
        if len(values) != len(ids):
            raise BadRowError(f'"{name}" has {len(values)} values, but "input_ids" has {len(ids)}.')
        if "mask" in name and values.max(initial=0) > 1:
            raise BadRowError(f'"{name}" holds {values.max()}, but a mask is 0 or 1.')
        if name in MASKS:
            labels = np.where(values != 0, ids if labels is None else labels, np.int32(IGNORE))
    # The trainer pads for itself, so padding that came with the row is taken out.
    kept = beside["attention_mask"] != 0 if "attention_mask" in beside else slice(None)
    restarts = "position_ids" in beside and bool((np.diff(beside["position_ids"][kept]) != 1).any())
    if restarts or len(as_list("seq_lengths", cells.get("seq_lengths") or [])) > 1:
        raise BadRowError(
            f'"{"position_ids" if restarts else "seq_lengths"}" says that the row packs several '
            "sequences, which would see each other. Give each a row: Ballast packs them itself."
        )
    return Tokens(ids[kept], None if labels is None else labels[kept])


def _integers(name: str, cell: object, vocabulary: int | None) -> Ids:
    values = as_list(name, cell)
    if len(values) > MAX_ROW:
        raise BadRowError(ROW_TOO_LARGE)
    if "mask" in name:
        values = [value if (flag := flag_in(value)) is None else int(flag) for value in values]
    limit = min(vocabulary or _INT32_MAX, _INT32_MAX)
    for value in values:
        if type(value) is not int:
            raise BadRowError(f'"{name}" holds {show(value)}, which is not an integer.')
        if value < 0 and (name, value) != ("labels", IGNORE):
            hint = f" Only {IGNORE} marks a label to ignore." if name == "labels" else ""
            raise BadRowError(f'"{name}" holds {value}, which is negative.{hint}')
        if value >= limit:
            raise BadRowError(
                f'"{name}" holds {value}, which is beyond the vocabulary (vocab_size is {limit}).'
            )
    return np.array(values, np.int32)
