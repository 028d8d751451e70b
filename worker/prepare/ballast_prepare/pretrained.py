"""A Hugging Face tokenizer, through the official libraries."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from .errors import BadRowError, InvalidInputError, one_line
from .reports import Json
from .token_files import Ids
from .tokenizer import Piece

# In characters. The tokenizers library needs over a hundred bytes for each while it works.
PIECE = 1 << 16
CONTEXT = 512
MAX_PIECE = 1 << 20

_END_OF_WORD = re.compile(r"\w\b")
_TRIES_PER_CUT = 64


def load(field: str, folder: Path) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # The libraries raise every kind, bare Exception among them.
        reason = one_line(error)
        if "custom code" in reason:
            reason = "it needs the model's own code, which Ballast never runs"
        raise InvalidInputError(
            f"{field}: the tokenizer in {folder} does not load: {reason}."
        ) from None


class PretrainedTokenizer:
    def __init__(self, field: str, folder: Path) -> None:
        self._tokenizer = tokenizer = load(field, folder)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InvalidInputError(
                f"{field}: {type(tokenizer).__name__} cannot say where its tokens lie in the "
                "text. Use a tokenizer that has a tokenizer.json, or give input_ids rows."
            )
        bare, dressed = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
        adds_bos = dressed[:1] != bare[:1] and dressed[0] == tokenizer.bos_token_id
        self.bos: int | None = dressed[0] if adds_bos else None
        self.eos: int | None = tokenizer.eos_token_id
        added = map(str, tokenizer.added_tokens_decoder.values())
        self.markers = [text for text in added if text.strip()]
        template = tokenizer.chat_template
        self.chat_template: str | None = (
            template.get("default") if isinstance(template, dict) else template
        )
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # It would add special tokens, and trim the offsets of tokens that hold spaces.
        self._backend.post_processor = None

    def split(self, blocks: Iterable[str]) -> Iterator[Piece]:
        # Each piece repeats the end of the one before, so that whatever the tokenizer does
        # at the start of a text, such as adding a space, happens to tokens we drop.
        text, lead, search_from = "", 0, PIECE
        for block in blocks:
            for offset in range(0, len(block), PIECE):
                text += block[offset : offset + PIECE]
                while len(text) > search_from + 2 * CONTEXT:
                    cut = self._find_cut(text, search_from)
                    if cut is None:
                        search_from = len(text) - CONTEXT
                        continue
                    yield Piece(text[:cut], lead)
                    text, lead, search_from = text[cut - CONTEXT :], CONTEXT, PIECE
        if text:
            yield Piece(text, lead)

    def _find_cut(self, text: str, start: int) -> int | None:
        """A place where what follows makes no difference to the tokens before it."""
        stop = len(text) - CONTEXT
        word_ends = (match.end() for match in _END_OF_WORD.finditer(text, start))
        candidates = [cut for cut in itertools.islice(word_ends, _TRIES_PER_CUT) if cut < stop]
        if len(text) > MAX_PIECE:
            candidates += range(stop - CONTEXT, stop)
        for cut in candidates:
            before = self._ids(text[cut - CONTEXT : cut])
            if self._ids(text[cut - CONTEXT : cut + CONTEXT])[: len(before)] == before:
                return cut
        if len(text) > MAX_PIECE:
            raise BadRowError(f"over {MAX_PIECE:,} characters in a row have no token boundary.")
        return None

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text).ids
        return ids

    def encode(self, pieces: list[Piece]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast([piece.text for piece in pieces])
        result = []
        for piece, encoding in zip(pieces, encodings, strict=True):
            dropped = len(self._ids(piece.text[: piece.lead])) if piece.lead else 0
            result.append(np.array(encoding.ids, np.int32)[dropped:])
        return result

    def encode_with_offsets(self, text: str) -> tuple[Ids, NDArray[np.int64]]:
        encoding = self._backend.encode(text)
        return np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def render(
        self, template: str, messages: list[Json], tools: list[object] | None, prompt: bool
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        )
