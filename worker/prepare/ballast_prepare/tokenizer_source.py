"""A tokenizer's files. They are loaded only if some row needs them."""

import functools
import hashlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from .cache import Cache, digest
from .errors import InvalidInputError
from .reports import Json
from .sources import TOKENIZER_FILES, VOCABULARY_FILES, read_config

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

# Raise it when the same tokenizer would be saved as other files.
_LAYOUT_VERSION = 3
# Beside the files: a line for each token, with its bytes in hexadecimal.
VOCABULARY = "vocabulary"


class TokenizerSource:
    def __init__(self, field: str, folder: Path | None) -> None:
        """No folder means `bytes`. `field` is the one in the job file that chose it."""
        self._field = field
        self._folder = folder
        self._files: list[Path] = []
        if folder and any((folder / name).is_file() for name in VOCABULARY_FILES):
            self._files = [folder / name for name in TOKENIZER_FILES if (folder / name).is_file()]
        elif field == "data.tokenizer" and folder:
            raise self._no_files()

    @functools.cached_property
    def fingerprint(self) -> str:
        if not self._folder or not self._files:
            return "absent" if self._folder else "bytes"
        from importlib.metadata import version

        config = read_config(self._folder)
        return digest(
            {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in self._files},
            # transformers picks the class by these, and the class can change the tokens.
            [config.get("model_type"), config.get("tokenizer_class")],
            [version("transformers"), version("tokenizers")],
        )

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        if not self._folder:
            from .tokenizer import ByteTokenizer

            return ByteTokenizer()
        if not self._files:  # transformers would make up a tokenizer with no vocabulary.
            raise self._no_files()
        from .pretrained import PretrainedTokenizer

        return PretrainedTokenizer(self._field, self._folder)

    @functools.cached_property
    def reads_the_clock(self) -> bool:
        """Whether one of its chat templates may."""
        holders = (path for path in self._files if path.name.endswith((".jinja", "_config.json")))
        return any(b"strftime_now" in path.read_bytes() for path in holders)

    def publish(self, cache: Cache, used: bool, templates: dict[str, str]) -> str:
        """Returns Plan.tokenizer_folder. `templates` are those that rows went through, by name."""
        source = self._folder
        if not source or not self._files:
            return ""

        def make(entry: Path) -> Json:
            folder = entry / "files"
            folder.mkdir()
            for path in self._files:
                if path.parent == source:
                    shutil.copyfile(path, folder / path.name)
            if used:
                from .pretrained import PretrainedTokenizer

                tokenizer = self.tokenizer
                assert isinstance(tokenizer, PretrainedTokenizer)
                tokenizer.save(folder, templates or tokenizer.chat_templates)
                (entry / VOCABULARY).write_text("\n".join(map(bytes.hex, tokenizer.vocabulary)))
            return {}

        key = digest(self.fingerprint, used, templates, _LAYOUT_VERSION)
        entry, _ = cache.get(f"tokenizer-{key}", make)
        return str(cache.keep(entry) / "files")

    def _no_files(self) -> InvalidInputError:
        return InvalidInputError(
            f"{self._field}: {self._folder} has no tokenizer files, such as tokenizer.json. "
            "Set data.tokenizer to a folder or hub name that has them, or to bytes."
        )
