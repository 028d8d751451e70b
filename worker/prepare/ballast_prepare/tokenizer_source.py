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

    def publish(self, cache: Cache, used: bool, template: str | None) -> str:
        """Returns Plan.tokenizer_folder. `template`, if any, replaces the tokenizer's own."""
        source = self._folder
        if not source or not self._files:
            return ""

        def make(entry: Path) -> Json:
            folder = entry / "files"
            folder.mkdir()
            if used:
                from .pretrained import load

                tokenizer = load(self._field, source)
                tokenizer.chat_template = template or tokenizer.chat_template
                tokenizer.save_pretrained(folder)
            else:
                for path in self._files:
                    shutil.copyfile(path, folder / path.name)
            return {}

        entry, _ = cache.get(f"tokenizer-{digest(self.fingerprint, used, template)}", make)
        return str(entry / "files")

    def _no_files(self) -> InvalidInputError:
        return InvalidInputError(
            f"{self._field}: {self._folder} has no tokenizer files, such as tokenizer.json. "
            "Set data.tokenizer to a folder or hub name that has them, or to bytes."
        )
