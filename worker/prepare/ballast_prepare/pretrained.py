"""A Hugging Face tokenizer, through the official libraries.

tokenizer.json decides the tokens. transformers is asked only for the special tokens' names and the
chat templates, since its classes build pipelines of their own in place of the file's.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from .errors import BadRowError, InvalidInputError, one_line
from .reports import Json
from .templates import clock
from .token_files import Ids
from .tokenizer import Piece

# In characters. The tokenizers library needs over a hundred bytes for each while it works.
PIECE = 1 << 16
CONTEXT = 512
MAX_PIECE = 1 << 20

_END_OF_WORD = re.compile(r"\w\b")
_TRIES_PER_CUT = 64


def _load(field: str, folder: Path) -> tuple[Any, Any]:
    """transformers' tokenizer, and the one of the tokenizers library, if there is one."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False
        )
        if not (file := folder / "tokenizer.json").is_file():
            return tokenizer, getattr(tokenizer, "backend_tokenizer", None)
        return tokenizer, Tokenizer.from_file(str(file))
    except Exception as error:  # The libraries raise every kind, bare Exception among them.
        reason = one_line(error)
        if "custom code" in reason:
            reason = "it needs the model's own code, which Ballast never runs"
        raise InvalidInputError(
            f"{field}: the tokenizer in {folder} does not load: {reason}."
        ) from None


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as letters from 256 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = sorted(set(range(256)).difference(printable))
    return {chr(b): b for b in printable} | {chr(256 + n): b for n, b in enumerate(others)}


def _raw_bytes(token: str) -> bytes:
    """Of a token that is only part of a character."""
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    alphabet = _byte_alphabet()
    return (
        bytes(map(alphabet.__getitem__, token)) if alphabet.keys() >= {*token} else token.encode()
    )


class PretrainedTokenizer:
    def __init__(self, field: str, folder: Path) -> None:
        tokenizer, backend = _load(field, folder)
        if backend is None:
            raise InvalidInputError(
                f"{field}: {type(tokenizer).__name__} cannot say where its tokens lie in the "
                "text. Use a tokenizer that has a tokenizer.json, or give input_ids rows."
            )
        self._tokenizer, self._backend = tokenizer, backend
        config = folder / "tokenizer_config.json"
        self._config: Json = json.loads(config.read_bytes()) if config.is_file() else {}
        # Some models name their chat tokens only here, and every transformers adds those.
        listed = self._config.get("added_tokens_decoder", {})
        size = backend.get_vocab_size()  # Slow: it copies the vocabulary.
        for number in sorted(map(int, listed)):
            if number == size:
                backend.add_tokens([AddedToken(**listed[str(number)])])
                size += backend.id_to_token(number) is not None
        backend.no_truncation()
        backend.no_padding()
        self._post_processor = backend.post_processor

        def id_of(token: str | None) -> int | None:
            return None if token is None else backend.token_to_id(token)

        bare, dressed = (backend.encode("a", add_special_tokens=add).ids for add in (False, True))
        adds_bos = dressed[:1] != bare[:1] and dressed[0] == id_of(tokenizer.bos_token)
        self.bos: int | None = dressed[0] if adds_bos else None
        self.eos: int | None = id_of(tokenizer.eos_token)
        added = backend.get_added_tokens_decoder()
        self.marker_ids: list[int] = [number for number in added if str(added[number]).strip()]
        self.markers = [str(added[number]) for number in self.marker_ids]
        named = tokenizer.chat_template or {}
        self.chat_templates: dict[str, str] = (
            named if isinstance(named, dict) else {"default": named}
        )
        # It would add special tokens, and trim the offsets of tokens that hold spaces.
        backend.post_processor = None

    @functools.cached_property
    def vocabulary(self) -> list[bytes]:
        backend = self._backend
        count = max(backend.get_vocab().values()) + 1
        # After another token, since decoders strip the space that a text begins with.
        first = self._ids("a")
        skipped = len(self.decode(first))
        pairs = [[*first, number] for number in range(count)]
        texts = backend.decode_batch(pairs, skip_special_tokens=False)
        return [
            _raw_bytes(backend.id_to_token(number)) if "\ufffd" in text else text[skipped:].encode()
            for number, text in enumerate(texts)
        ]

    def save(self, folder: Path, templates: dict[str, str]) -> None:
        """Over the original files, so that transformers 4 and 5 take tokenizer.json as it is."""
        whole = Tokenizer.from_str(self._backend.to_str())
        whole.post_processor = self._post_processor
        whole.save(str(folder / "tokenizer.json"))
        special = {
            name: token
            for name, token in self._tokenizer.special_tokens_map.items()
            if isinstance(token, str) and whole.token_to_id(token) is not None
        }
        kept = ("model_max_length", "padding_side", "truncation_side")
        config = {key: self._config[key] for key in kept if key in self._config} | special
        config |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        if templates.keys() == {"default"}:
            (folder / "chat_template.jinja").write_text(templates["default"], "utf-8")
        elif templates:
            config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")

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
        self,
        template: str,
        messages: list[Json],
        tools: list[object] | None,
        prompt: bool,
        now: datetime | None,
    ) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                add_generation_prompt=prompt,
                tokenize=False,
                **clock(now),
            )
        )
