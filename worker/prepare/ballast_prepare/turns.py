"""Brings a row's turns and tools, however they are spelt, into transformers' form."""

import json

from .cells import as_flag, as_json, as_list, as_text, show
from .columns import normal
from .errors import BadRowError
from .reports import Json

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
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
# Keys that say whether a turn is learned, and what they hold when it is.
_LEARNED_IF = dict.fromkeys(["loss", "learn", "train", "trainable", "training", "loss_mask"], True)
_LEARNED_IF |= dict.fromkeys(["step_loss_mask", "weight", "loss_weight", "loss_scale"], True)
_LEARNED_IF |= {"mask": False, "masked": False}
_PARTLY_LEARNED = ("train_detail", "training_detail")


def make_turn(name: str, item: object) -> Json:
    """`name` is its column. The result has "learned", which is false only if the row says so."""
    if not isinstance(item, dict):
        raise BadRowError(f'each turn of "{name}" must be an object, but one is {show(item)}.')
    turn = {normal(key): value for key, value in item.items() if value is not None}
    role = turn.pop("role", turn.pop("from", None))
    calls = as_list("tool_calls", turn.pop("tool_calls", None) or [])
    if call := turn.pop("function_call", None):
        calls = [*calls, as_json("function_call", call)]
    content = turn.pop("content", turn.pop("value", "" if calls else None))
    if role is None or content is None:
        missing = '"role" (or "from")' if role is None else '"content" (or "value")'
        raise BadRowError(f'a turn of "{name}" has no {missing}.')
    spelt = normal(str(role))
    if spelt not in _ROLES:
        raise BadRowError(
            f'a turn of "{name}" has the role {show(role)}. Use system, user, assistant or tool.'
        )
    if spelt.endswith("_call") and content:
        listed = as_json(spelt, content)
        calls, content = [*calls, *(listed if isinstance(listed, list) else [listed])], ""
    if isinstance(content, list):
        content = "".join(map(_text_part, content))
    if calls:
        turn["tool_calls"] = list(map(_call, calls))
    turn |= {"role": _ROLES[spelt], "content": as_text("content", content)}
    return turn | {"learned": _is_learned(turn)}


def make_tools(name: str, value: object) -> list[object]:
    return [_as_function(tool) for tool in as_list(name, value or [])]


def history_turns(value: object) -> list[Json]:
    """Alpaca's earlier exchanges."""
    turns = []
    for pair in as_list("history", value or []):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRowError(f'"history" must hold [prompt, reply] pairs, but has {show(pair)}.')
        turns += [
            make_turn("history", {"role": role, "content": text})
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return turns


def _is_learned(turn: Json) -> bool:
    for key in _PARTLY_LEARNED:
        if turn.get(key):
            raise BadRowError(f'a turn has "{key}", but a turn is learned whole or not at all.')
    says = {key: as_flag(key, turn[key]) == on for key, on in _LEARNED_IF.items() if key in turn}
    if len(set(says.values())) > 1:
        raise BadRowError(f"a turn's {' and '.join(map(json.dumps, says))} disagree.")
    # These are also what other tools write on every turn when they mean nothing by it.
    asked = [key for key, learned in says.items() if learned and key not in ("weight", "masked")]
    if asked and turn["role"] != "assistant":
        raise BadRowError(
            f'"{asked[0]}" asks for a {turn["role"]} turn to be learned, but only the '
            "assistant's are. Remove it, or give the row as input_ids and labels."
        )
    return all(says.values())


def _as_function(item: object) -> object:
    bare = isinstance(item, dict) and "name" in item and not item.keys() & {"function", "type"}
    return {"type": "function", "function": item} if bare else item


def _call(item: object) -> object:
    """OpenAI writes the arguments as a string of JSON."""
    call = _as_function(item)
    if isinstance(call, dict) and isinstance(function := call.get("function"), dict):
        arguments = as_json("arguments", function.get("arguments") or {})
        return call | {"function": function | {"arguments": arguments}}
    return call


def _text_part(part: object) -> str:
    if not isinstance(part, dict) or part.get("text") is None:
        raise BadRowError(f'"content" has a part that is not text: {show(part)}.')
    return as_text("content", part["text"])
