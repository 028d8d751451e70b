"""Turns a conversation into tokens, and finds the assistant's among them.

The text is whatever the template makes of the whole conversation. A template may rewrite a
turn once later ones follow it, so lengths of rendered prefixes say nothing about positions.
Instead the conversation is rendered again with a mark at the end of each message. A reply
starts where the prompt for it stops, measured from the mark before; it ends with the first
closing token after its own mark.
"""

import os
import re

import numpy as np

from .errors import BadRowError, InvalidInputError, one_line
from .examples import Conversation, Tokens, check_unicode
from .reports import Json
from .templates import ALPACA, NONE, PLAIN
from .token_files import IGNORE
from .tokenizer import Tokenizer

# Digits pass unchanged through filters such as trim, upper and tojson.
_MARK_EDGE = "70419836250731"
_MARK = re.compile(rf"{_MARK_EDGE}(\d{{8}}){_MARK_EDGE}")
_SPACE = re.compile(r"\s*")
# Tokens are tried on this much of a long row first, since the rest will be truncated.
_CHARACTERS_PER_TOKEN = 8
_SPARE_TOKENS = 256


def _mark(index: int) -> str:
    return f"{_MARK_EDGE}{index:08}{_MARK_EDGE}"


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None, name: str) -> None:
        """Without a template it takes the tokenizer's. `name` is data.template, for messages."""
        self._tokenizer = tokenizer
        self._name = "the tokenizer's chat template" if name == "auto" else name
        self.warnings: list[str] = []
        template = template or tokenizer.chat_template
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
        messages = [self._with_input(message) for message in conversation.messages]
        if "tool_calls" not in self.template and any(m.get("tool_calls") for m in messages):
            raise BadRowError(f'a turn has "tool_calls", which {self._name} would leave out.')
        text = check_unicode("the row", self._render(messages, conversation.tools))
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

    def _with_input(self, message: Json) -> Json:
        """Only the Alpaca format has a place for an instruction's input."""
        if "input" not in message or self.template.endswith(ALPACA):
            return message
        return message | {"content": f"{message['content']}\n\n{message['input']}"}

    def _render(
        self, messages: list[Json], tools: list[object] | None = None, prompt: bool = False
    ) -> str:
        try:
            return self._tokenizer.render(self.template, messages, tools, prompt)
        except Exception as error:  # A template's expressions can raise anything.
            line = f" on its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadRowError(f"{self._name} fails{line}: {one_line(error)}") from None

    def _find_closings(self) -> tuple[str, str]:
        """What ends a reply that more turns follow, and one that is last. Empty for a space."""
        turns: list[Json] = [
            {"role": role, "content": _mark(index)}
            for index, role in enumerate(["user", "assistant"] * 2)
        ]
        try:
            short = self._render(turns[:2])
        except BadRowError as error:
            raise InvalidInputError(f"data.template: {error}") from None
        if _mark(0) not in short or _mark(1) not in short:
            raise InvalidInputError(
                f"data.template: {self._name} does not write out the user's and the assistant's "
                "turns. A template is given `messages`, each with a `role` and a `content`."
            )
        tail = short.rpartition(_mark(1))[2]
        last = self._first_marker(tail) or tail.strip()
        try:
            between = self._render(turns).partition(_mark(1))[2].partition(_mark(2))[0]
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
        marked = [_with_mark(message, index) for index, message in enumerate(messages)]
        plain, marks = _take_marks(self._render(marked, conversation.tools))
        if plain != text:
            raise BadRowError(
                f"{self._name} rewrites this row in a way that hides where the assistant's "
                "turns lie. Change the row or data.template."
            )
        spans = []
        for index in conversation.replies:
            message = messages[index]
            if index not in marks and not message.get("tool_calls"):
                continue  # The template dropped this turn.
            start = self._reply_start(marked[:index], conversation.tools, text, marks)
            if start is None:
                start = _content_start(message, text, marks.get(index))
            if start >= stop:
                break
            content_end = marks.get(index, start)
            bound = min((at for at in marks.values() if at > content_end), default=len(text))
            spans.append((start, self._reply_end(text, content_end, bound)))
        return spans

    def _reply_start(
        self, before: list[Json], tools: list[object] | None, text: str, marks: dict[int, int]
    ) -> int | None:
        """None where no prompt can be made, as for a reply that opens the conversation."""
        try:
            prompt, prompt_marks = _take_marks(self._render(before, tools, prompt=True))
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


def _with_mark(message: Json, index: int) -> Json:
    """Puts the mark where trimming, or a test of how the content ends, will not notice it."""
    content = message["content"]
    body = content.rstrip()
    if message["role"] != "assistant" and body.endswith(">") and "</" in body:
        body = body[: body.rfind("</")].rstrip()
    return message | {"content": body + _mark(index) + content[len(body) :]} if body else message


def _take_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where in it each message's mark was."""
    parts = _MARK.split(marked)
    marks, position = {}, 0
    for text, index in zip(parts[::2], parts[1::2], strict=False):
        position += len(text)
        marks[int(index)] = position
    return "".join(parts[::2]), marks


def _content_start(message: Json, text: str, end: int | None) -> int:
    if end is None:
        raise BadRowError("a tool call has no turn before it.")
    content = message["content"].strip()[::-1]
    return end - len(os.path.commonprefix([content, text[:end][::-1]]))
