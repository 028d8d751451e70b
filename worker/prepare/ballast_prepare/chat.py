"""Turns a conversation into tokens, and finds the assistant's among them.

The text is whatever the template makes of the whole conversation. A template may rewrite a
turn once later ones follow it, so lengths of rendered prefixes say nothing about positions.
Instead the conversation is rendered again with a mark at the end of each message. A reply
starts where the prompt for it stops, measured from the mark before; it ends with the first
closing token after its own mark.
"""

import functools
import json
import os
import re
from datetime import datetime

import numpy as np

from .cells import check_unicode
from .errors import BadRowError, InvalidInputError, one_line
from .examples import Conversation, Tokens
from .marks import (
    REASONING_KEYS,
    Probe,
    count_marks,
    cut_at_mark,
    mark,
    take_marks,
    with_mark,
    with_marked_call,
)
from .reports import Json
from .templates import ALPACA, NONE, PLAIN
from .token_files import IGNORE
from .tokenizer import Tokenizer

_SPACE = re.compile(r"\s*")
# Tokens are tried on this much of a long row first, since the rest will be truncated.
_CHARACTERS_PER_TOKEN = 8
_SPARE_TOKENS = 256


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None, name: str, date: str) -> None:
        """`name` is data.template, for messages. `date` is the template's today, in ISO form."""
        self._now = datetime.fromisoformat(date) if date else None
        self._tokenizer = tokenizer
        self._name = "the tokenizer's chat template" if name == "auto" else name
        self.warnings: list[str] = []
        if not template:
            template = PLAIN
            self.warnings.append(
                "The tokenizer has no chat template, so Ballast's plain one is used "
                '("User:", "Assistant:"). Set data.template to choose another.'
            )
        if template in (PLAIN, NONE, ALPACA) and tokenizer.bos is not None:
            template = "{{- bos_token }}\n" + template
        self.template = template
        self._closing, self._last_closing = self._find_closings()
        if tokenizer.eos is not None and self._last_closing not in tokenizer.markers:
            self.warnings.append(
                f"data.template: {self._name} puts no special token after the assistant's turn, "
                "so the model will not learn to stop. Add {{ eos_token }} there."
            )

    def encode(self, conversation: Conversation, length: int) -> Tokens:
        """Gives at least the first `length` tokens, and more than that if the row is longer."""
        messages = [self._fitted(self._with_input(message)) for message in conversation.messages]
        text = check_unicode("the row", self._render(messages, conversation.tools))
        self._check_nothing_is_left_out(Probe(messages, conversation.tools))
        enough = length + _SPARE_TOKENS
        characters = enough * _CHARACTERS_PER_TOKEN
        while True:
            ids, offsets = self._tokenizer.encode_with_offsets(text[:characters])
            if characters >= len(text) or len(ids) >= enough:
                break
            characters *= 2

        labels = np.full_like(ids, IGNORE)
        stop = int(offsets[length, 1]) if len(ids) > length else len(text)
        for start, end in self._reply_spans(messages, conversation, text, stop):
            inside = (offsets[:, 1] > start) & (offsets[:, 0] < end)
            labels[inside] = ids[inside]

        if (bos := self._tokenizer.bos) is not None:
            first = int(np.argmax(ids != bos))
            ids = np.insert(ids[first:], 0, bos)
            labels = np.insert(labels[first:], 0, IGNORE)
        return Tokens(ids, labels)

    def encode_prompt(self, text: str) -> list[int]:
        """As the user's first turn, up to where the assistant would speak."""
        rendered = self._render([{"role": "user", "content": text}], prompt=True)
        ids: list[int] = self._tokenizer.encode_with_offsets(rendered)[0].tolist()
        return ids

    def _with_input(self, message: Json) -> Json:
        """Only the Alpaca format has a place for an instruction's input."""
        if "input" not in message or self.template.endswith(ALPACA):
            return message
        return message | {"content": f"{message['content']}\n\n{message['input']}"}

    def _fitted(self, message: Json) -> Json:
        """With its reasoning under the key that the template reads, and without a closing token
        that the template adds."""
        if message["role"] != "assistant":
            return message
        fitted = dict(message)
        given = [key for key in REASONING_KEYS if message.get(key)]
        if len(given) == 1 and self._reasoning_keys and given[0] not in self._reasoning_keys:
            fitted[self._reasoning_keys[0]] = fitted.pop(given[0])
        while (body := fitted["content"].rstrip()).endswith(self._ends):
            end = next(filter(body.endswith, self._ends))
            fitted["content"] = body.removesuffix(end)
        return fitted

    @functools.cached_property
    def closing_ids(self) -> set[int]:
        """The special tokens that end the assistant's turns."""
        ids = dict(zip(self._tokenizer.markers, self._tokenizer.marker_ids, strict=True))
        return {ids[text] for text in (self._closing, self._last_closing) if text in ids}

    @functools.cached_property
    def _ends(self) -> tuple[str, ...]:
        eos = self._tokenizer.eos
        if self._last_closing not in self._tokenizer.markers:
            return ()
        return self._last_closing, *([] if eos is None else [self._tokenizer.decode([eos])])

    @functools.cached_property
    def _reasoning_keys(self) -> list[str]:
        """Those that the template writes out."""
        reply = {"role": "assistant", "content": "b"}
        return [
            key
            for key in REASONING_KEYS
            if mark(0) in self._try([{"role": "user", "content": "a"}, reply | {key: mark(0)}])
        ]

    @functools.cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Such a template fails on an object, or prints it as Python would."""
        function = {"name": "f", "arguments": {mark(0): "v"}}
        call = {"id": "123456789", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._try([{"role": "user", "content": "a"}, reply])
        return not text or f"{{'{mark(0)}'" in text

    def _try(self, messages: list[Json]) -> str:
        try:
            return self._tokenizer.render(self.template, messages, None, False, self._now)
        except Exception:  # A template's expressions can raise anything.
            return ""

    def _check_nothing_is_left_out(self, probe: Probe) -> None:
        if not probe.pieces:
            return
        found = count_marks(self._render(probe.messages, probe.tools))
        for index, piece in enumerate(probe.pieces):
            if not found[index]:
                raise self._left_out(piece)

    def _left_out(self, piece: str) -> BadRowError:
        return BadRowError(
            f"{self._name} would leave out {piece}. Take that out of the row, or set "
            "data.template to one that has a place for it."
        )

    def _render(
        self, messages: list[Json], tools: list[object] | None = None, prompt: bool = False
    ) -> str:
        if any("tool_calls" in message for message in messages) and self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        try:
            return self._tokenizer.render(self.template, messages, tools, prompt, self._now)
        except Exception as error:  # A template's expressions can raise anything.
            line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadRowError(f"{self._name} fails{line}: {one_line(error)}") from None

    def _find_closings(self) -> tuple[str, str]:
        """What ends a reply that more turns follow, and one that is last. Empty for a space."""
        turns: list[Json] = [
            {"role": role, "content": mark(index)}
            for index, role in enumerate(["user", "assistant"] * 2)
        ]
        try:
            short = self._render(turns[:2])
        except BadRowError as error:
            raise InvalidInputError(f"data.template: {error}") from None
        if mark(0) not in short or mark(1) not in short:
            raise InvalidInputError(
                f"data.template: {self._name} does not write out the user's and the assistant's "
                "turns. A template is given `messages`, each with a `role` and a `content`."
            )
        tail = short.rpartition(mark(1))[2]
        last = self._first_marker(tail) or tail.strip()
        try:
            between = self._render(turns).partition(mark(1))[2].partition(mark(2))[0]
        except BadRowError:  # It takes one exchange only, and will say so of a row with more.
            return last, last
        if last and last in between:
            return last, last
        marker = self._first_marker(between)
        return marker if between.lstrip().startswith(marker) else "", last

    def _first_marker(self, text: str) -> str:
        found = [marker for marker in self._tokenizer.markers if marker in text]
        return min(found, key=lambda marker: (text.index(marker), -len(marker)), default="")

    def _reply_spans(
        self, messages: list[Json], conversation: Conversation, text: str, stop: int
    ) -> list[tuple[int, int]]:
        """The characters of `text` that the loss covers, at least as far as `stop`."""
        marked = [with_mark(message, index) for index, message in enumerate(messages)]
        marked_text = self._render(marked, conversation.tools)
        plain, marks = take_marks(marked_text)
        found = count_marks(marked_text)
        for index, message in enumerate(messages):
            piece = f'the "content" of turn {index + 1} ({message["role"]})'
            if message["content"].strip() and not found[index]:
                raise self._left_out(piece)
            if found[index] > 1:
                raise BadRowError(f"{self._name} writes {piece} {found[index]} times.")
        if plain != text:
            raise BadRowError(
                f"{self._name} rewrites this row in a way that hides where the assistant's "
                "turns lie. Change the row or data.template."
            )
        spans = []
        for index in conversation.replies:
            message = messages[index]
            start = self._reply_start(marked[:index], conversation.tools, text, marks)
            if start is None:
                start = _content_start(message, text, marks.get(index))
            if start >= stop:
                break
            if end := self._end_of_calls(messages, index, conversation.tools, text):
                spans.append((start, end))
                continue
            content_end = marks.get(index, start)
            bound = min((at for at in marks.values() if at > content_end), default=len(text))
            spans.append((start, self._reply_end(text, content_end, bound)))
        return spans

    def _end_of_calls(
        self, messages: list[Json], index: int, tools: list[object] | None, text: str
    ) -> int | None:
        """Calls may have closing tokens of their own, or none. So a turn that has some ends where
        the conversation would if it were the last."""
        if not (turn := with_marked_call(messages[index])):
            return None
        before, after = [*messages[:index], turn], messages[index + 1 :]
        plain, at = cut_at_mark(self._render(before + after, tools))
        ending, start = cut_at_mark(self._render(before, tools))
        if plain != text or start is None or at is None:
            return None
        tail = ending[start:].rstrip()
        common = os.path.commonprefix([tail, text[at : at + len(tail)]])
        if common != tail:  # What only a last turn has may begin like the next turn's first token.
            common = re.sub(r"[<\[][^<>\[\]]*$", "", common)
        return at + len(common)

    def _reply_start(
        self, before: list[Json], tools: list[object] | None, text: str, marks: dict[int, int]
    ) -> int | None:
        """None where no prompt can be made, as for a reply that opens the conversation."""
        try:
            prompt, prompt_marks = take_marks(self._render(before, tools, prompt=True))
        except BadRowError:
            return None
        if not before or text.startswith(prompt):
            return len(prompt) if before else None
        shared = prompt_marks.keys() & marks.keys()
        if not shared:
            return None
        anchor = max(shared, key=lambda index: prompt_marks[index])
        lead_in, at = prompt[prompt_marks[anchor] :], marks[anchor]
        common = os.path.commonprefix([lead_in, text[at : at + len(lead_in)]])
        if common != lead_in:
            # The prompt opens something, such as <think>, that this turn does not have. A
            # match that ends inside a word or tag is chance.
            while common and not (common[-1].isspace() or common[-1] in ">]:"):
                common = common[:-1]
        return at + len(common)

    def _reply_end(self, text: str, content_end: int, bound: int) -> int:
        closings = self._closing, self._last_closing
        for closing in filter(None, reversed(closings) if bound == len(text) else closings):
            if (at := text.find(closing, content_end, bound)) >= 0:
                return at + len(closing)
        space = _SPACE.match(text, content_end)
        assert space
        return space.end()


def _with_arguments_as_text(message: Json) -> Json:
    def as_text(call: object) -> object:
        if not isinstance(call, dict) or not isinstance(function := call.get("function"), dict):
            return call
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        return call | {"function": function | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_text, calls))} if calls else message


def _content_start(message: Json, text: str, end: int | None) -> int:
    if end is None:
        raise BadRowError("a tool call has no turn before it.")
    content = message["content"].strip()[::-1]
    return end - len(os.path.commonprefix([content, text[:end][::-1]]))
