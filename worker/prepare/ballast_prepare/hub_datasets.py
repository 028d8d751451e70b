"""A split of a data set on the Hugging Face hub, through `datasets`, as a Parquet file."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .cache import Cache, digest
from .errors import InvalidInputError, TransientError, one_line
from .files import DataFile, describe_file
from .hub import Repository
from .reports import Json, Reporter


@contextlib.contextmanager
def _torch_unlisted() -> Iterator[None]:
    """`datasets` takes the None that keeps torch from being imported for the module itself."""
    entry = {"torch": sys.modules.pop("torch")} if "torch" in sys.modules else {}
    try:
        yield
    finally:
        sys.modules.update(entry)


class HubDataset:
    """One commit. A split that the cache has needs neither `datasets` nor the hub's files."""

    def __init__(self, field: str, spec: Json, reporter: Reporter) -> None:
        self._field, self._spec, self._reporter = field, {"split": "train"} | spec, reporter
        self._name, self._config = spec["dataset"], spec.get("config")
        self.commit = Repository(
            f"{field}.dataset", self._name, spec.get("revision"), reporter, "dataset"
        ).commit

    def split(self, key: str, cache: Cache) -> DataFile:
        """`key` is the field that names it."""
        split = self._spec[key]
        entry, _ = cache.get(
            f"dataset-{digest(self._name, self._config, split, self.commit)}",
            lambda folder: self._save(key, folder),
        )
        file = describe_file(self._field, entry / "rows.parquet")
        file.label = f"{self._name} ({', '.join(filter(None, [self._config, split]))})"
        return file

    @_torch_unlisted()
    def _save(self, key: str, folder: Path) -> Json:
        if not importlib.util.find_spec("datasets"):
            raise InvalidInputError(
                f"{self._field}.dataset needs the package `datasets` on the nodes. Install it with "
                "pip, or in a checkout with `./dev extras`."
            )
        # It would otherwise count each load, at a host that is not the hub.
        os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
        os.environ["USE_TORCH"] = "0"
        import datasets

        datasets.disable_progress_bars()
        self._reporter.send("progress", f"Downloading {self._name}")
        try:
            rows = datasets.load_dataset(
                self._name, self._config, split=self._spec[key], revision=self.commit
            )
        except (OSError, datasets.exceptions.DatasetGenerationError) as error:
            is_lasting = isinstance(error, FileNotFoundError | datasets.exceptions.DatasetsError)
            kind = InvalidInputError if is_lasting else TransientError
            raise kind(
                f"{self._field}.dataset: {self._name}: {one_line(error.__cause__ or error)}"
            ) from None
        except (ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            # These name the configs or the splits that there are.
            raise InvalidInputError(
                f"{self._field}.dataset: {self._name}: {one_line(error)}"
            ) from None
        rows.to_parquet(folder / "rows.parquet")
        return {}
