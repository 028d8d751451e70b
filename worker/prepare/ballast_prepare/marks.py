"""Marks that are put in a conversation's text, to see where a template puts it, if anywhere."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .reports import Json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

# Digits pass unchanged through filters such as trim, upper and tojson.
_EDGE = "70419836250731"
_MARK = re.compile(rf"{_EDGE}(\d{{8}}){_EDGE}")
_TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
_TAGS = re.compile(_TAG)
_TAG_OR_WORD = re.compile(rf"{_TAG}|(\w+)")


def mark(index: int) -> str:
    return f"{_EDGE}{index:08}{_EDGE}"


def with_mark(message: Json, index: int) -> Json:
    """Puts the mark where trimming, or a test of how the content ends, will not notice it."""
    content = message["content"]
    body = content.rstrip()
    if message["role"] != "assistant" and body.endswith(">") and "</" in body:
        body = body[: body.rfind("</")].rstrip()
    return message | {"content": body + mark(index) + content[len(body) :]} if body else message


def take_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where in it each message's mark was."""
    parts = _MARK.split(marked)
    marks, position = {}, 0
    for text, index in zip(parts[::2], parts[1::2], strict=False):
        position += len(text)
        marks[int(index)] = position
    return "".join(parts[::2]), marks


def with_marked_call(message: Json) -> Json | None:
    """With mark 0 after the name of its last tool call; None if there is no such name."""
    *others, last = message.get("tool_calls") or [None]
    function = last.get("function") if isinstance(last, dict) else None
    if not last or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return None
    marked = last | {"function": function | {"name": function["name"] + mark(0)}}
    return message | {"tool_calls": [*others, marked]}


def cut_at_mark(marked: str) -> tuple[str, int | None]:
    """The text without mark 0, and where that first was."""
    at = marked.find(mark(0))
    return marked.replace(mark(0), ""), None if at < 0 else at


def count_marks(marked: str) -> Counter[int]:
    return Counter(map(int, _MARK.findall(marked)))


class Probe:
    """A conversation with a mark in each piece of it that a template might leave out, other than
    the ends of its contents."""

    def __init__(self, messages: list[Json], tools: list[object] | None) -> None:
        # By mark, what holds it.
        self.pieces: list[str] = []
        self.messages = [self._turn(turn, number) for number, turn in enumerate(messages, 1)]
        self.tools = tools and [self._function(tool, '"tools"') for tool in tools]

    def _marked(self, text: str, piece: str) -> str:
        self.pieces.append(piece)
        return text.rstrip() + mark(len(self.pieces) - 1)

    def _turn(self, turn: Json, number: int) -> Json:
        marked = dict(turn)
        if turn["role"] == "assistant" and _TAGS.search(turn["content"]):
            marked["content"] = "".join(self._between_tags(turn["content"], number))
        for key in REASONING_KEYS:
            if isinstance(turn.get(key), str) and turn[key].strip():
                marked[key] = self._marked(turn[key], f'the "{key}" of turn {number}')
        if calls := turn.get("tool_calls"):
            piece = f'the "tool_calls" of turn {number}'
            marked["tool_calls"] = [self._function(call, piece) for call in calls]
        return marked

    def _between_tags(self, content: str, number: int) -> Iterator[str]:
        """Templates cut a reply at tags such as </think>, so each stretch gets a mark."""
        done, tag, wanted = 0, "", True
        for match in _TAG_OR_WORD.finditer(content):
            if not match[1]:
                tag, wanted = match[0], True
            elif wanted:
                place = f"after {tag}" if tag else "before the first tag"
                piece = f'the text {place} in the "content" of turn {number}'
                yield self._marked(content[done : match.end()], piece)
                done, wanted = match.end(), False
        yield content[done:]

    def _function(self, item: Any, piece: str) -> Any:
        """A tool or a call: its name, its description and its arguments."""
        if not isinstance(item, dict):
            return item
        if "function" in item:
            return item | {"function": self._function(item["function"], piece)}
        marked = dict(item)
        for key in "name", "description":
            if isinstance(item.get(key), str) and item[key]:
                marked[key] = self._marked(item[key], piece)
        if isinstance(item.get("arguments"), dict) and item["arguments"]:
            marked["arguments"] = item["arguments"] | {"probe": self._marked("", piece)}
        return marked if marked != item else item | {"probe": self._marked("", piece)}
