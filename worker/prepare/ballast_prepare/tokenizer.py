"""What preparation needs of a tokenizer, and the `bytes` one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .reports import Json
from .token_files import Ids


@dataclass
class Piece:
    """A stretch of a document, after `lead` characters that are there only as context."""

    text: str
    lead: int = 0


class Tokenizer(Protocol):
    """Encoding adds no special tokens."""

    # The token that it puts before every text, if any.
    bos: int | None
    eos: int | None
    # The text of each token that could end a turn.
    markers: list[str]
    # Their ids.
    marker_ids: list[int]
    # By name: "default", and "tool_use" for rows that have tools.
    chat_templates: dict[str, str]

    @property
    def vocabulary(self) -> list[bytes]:
        """By id, what each token adds to a text."""

    def split(self, blocks: Iterable[str]) -> Iterator[Piece]:
        """Cuts a document into pieces of bounded size whose tokens, joined, are its own."""

    def encode(self, pieces: list[Piece]) -> list[Ids]: ...

    def encode_with_offsets(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        """Also gives each token's first character and the one after its last."""

    def decode(self, ids: list[int]) -> str: ...

    def render(
        self,
        template: str,
        messages: list[Json],
        tools: list[object] | None,
        prompt: bool,
        now: datetime | None,
    ) -> str:
        """Applies a chat template; with `prompt`, up to where the assistant would speak."""


class ByteTokenizer:
    """A token is a byte of UTF-8."""

    def __init__(self) -> None:
        self.bos: int | None = None
        self.eos: int | None = None
        self.markers: list[str] = []
        self.marker_ids: list[int] = []
        self.chat_templates: dict[str, str] = {}
        self.vocabulary = [bytes([byte]) for byte in range(256)]

    def split(self, blocks: Iterable[str]) -> Iterator[Piece]:
        return (Piece(block) for block in blocks if block)

    def encode(self, pieces: list[Piece]) -> list[Ids]:
        return [np.frombuffer(piece.text.encode(), np.uint8).astype(np.int32) for piece in pieces]

    def encode_with_offsets(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        [ids] = self.encode([Piece(text)])
        ends = np.cumsum(ids & 0xC0 != 0x80)  # Every byte but a continuation starts a character.
        return ids, np.stack([ends - 1, ends], axis=1)

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def render(
        self,
        template: str,
        messages: list[Json],
        tools: list[object] | None,
        prompt: bool,
        now: datetime | None,
    ) -> str:
        from .templates import clock, compile_template

        return compile_template(template).render(
            messages=messages,
            tools=tools,
            add_generation_prompt=prompt,
            bos_token="",
            eos_token="",
            **clock(now),
        )
