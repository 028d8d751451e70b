"""Files of a Hugging Face repository, through huggingface_hub with its cache and token."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]

from .errors import InvalidInputError, TransientError, one_line
from .reports import Reporter

# Statuses that a retry would meet again.
_REFUSALS = (400, 401, 403, 404, 410, 451)


class Repository:
    """One commit of a repository. What is in the cache works without the network."""

    def __init__(self, field: str, name: str, revision: str | None, reporter: Reporter) -> None:
        self._field = field
        self._name = name
        self._revision = revision
        self._reporter = reporter
        reporter.progress(f"Looking up {name} on the Hugging Face hub")
        with self._explained():
            # With nothing to fetch, this resolves the revision and caches the list of files.
            self._folder = Path(snapshot_download(name, revision=revision, allow_patterns=[]))
            self.commit = self._revision = self._folder.name
            listing = get_cached_repo_tree(name, revision=self.commit)
        self._sizes = {file.path: file.size for file in listing}
        # Those at the top level.
        self.files = [path for path in self._sizes if "/" not in path]

    def require(self, *alternatives: str) -> None:
        if not any(name in self._sizes for name in alternatives):
            raise InvalidInputError(
                f"{self._field}: {self._name} has no {' or '.join(alternatives)} at its top level."
            )

    def fetch(self, *names: str) -> Path:
        """Downloads those of the files that the repository has, and returns its folder."""
        missing = [n for n in names if n in self._sizes and not (self._folder / n).exists()]
        if missing:
            self._remove_abandoned_downloads()
            with self._explained():
                snapshot_download(
                    self._name,
                    revision=self.commit,
                    allow_patterns=[glob.escape(name) for name in missing],
                    tqdm_class=self._progress_bar(sum(self._sizes[name] for name in missing)),
                )
        return self._folder

    def _remove_abandoned_downloads(self) -> None:
        """A killed download leaves a file that no later one resumes. A live one holds a lock."""
        storage = self._folder.parents[1]
        for path in (storage / "blobs").glob("*.incomplete"):
            lock = storage.parent / ".locks" / storage.name / f"{path.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), WeakFileLock(lock, timeout=0.1):
                path.unlink()

    def _progress_bar(self, total_bytes: int) -> type[tqdm]:
        name, reporter = self._name, self._reporter
        bars: list[Any] = []

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]
                self.done = 0.0
                if kwargs.get("unit") == "B":
                    bars.append(self)

            def update(self, n: float | None = 1) -> None:
                self.done += n or 0
                # One bar counts bytes received and another bytes written.
                done = min(max((bar.done for bar in bars), default=0), total_bytes)
                reporter.progress(
                    f"Downloading {name}: {done / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB"
                )

        return Bar

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        field, name = self._field, self._name
        neither = f"{field}: {name} is not a local folder, and"
        try:
            yield
        except errors.HFValidationError:
            raise InvalidInputError(f"{neither} is not a hub name (owner/model) either.") from None
        except errors.RevisionNotFoundError:
            raise InvalidInputError(
                f"model.revision: {name} has no branch, tag or commit {self._revision}."
            ) from None
        except errors.GatedRepoError:
            raise InvalidInputError(
                f"{field}: {name} is gated. Accept its terms on the hub, and give the agent a "
                "token in HF_TOKEN or with `hf auth login`."
            ) from None
        except (
            errors.LocalEntryNotFoundError,
            errors.CachedRepoTreeNotFoundError,
            errors.OfflineModeIsEnabled,
            errors.XetDownloadError,
            httpx.HTTPError,
        ) as error:
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _REFUSALS:
                raise InvalidInputError(
                    f"{neither} the hub has no such model that it will give out (HTTP "
                    f"{cause.response.status_code}). Check the spelling; a private model needs "
                    "a token in HF_TOKEN."
                ) from None
            raise TransientError(
                f"{neither} the hub could not be reached for what its cache lacks: "
                f"{one_line(cause or error)}"
            ) from None
