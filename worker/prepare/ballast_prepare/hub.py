"""Files of a Hugging Face repository, through huggingface_hub with its cache and token."""

import contextlib
import glob
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils import parse_ratelimit_headers, tqdm  # type: ignore[attr-defined]

from .errors import InvalidInputError, TransientError, one_line
from .reports import Reporter

# Statuses that a retry would meet again.
_REFUSALS = (400, 401, 404, 410, 451)
# The hub counts requests over five minutes.
_RATE_WINDOW_SECONDS = 300
_MOST_RATE_WAITS = 5
_ABANDONED_SECONDS = 600
# from_pretrained leaves these on the hub where there is a tokenizer.json, which says the same.
_REDUNDANT = {"vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model"}


class Repository:
    """One commit of a repository. What is in the cache works without the network."""

    def __init__(
        self, field: str, name: str, revision: str | None, reporter: Reporter, kind: str = "model"
    ) -> None:
        self._field = field
        self._kind = kind
        self._name = name
        self._revision = revision
        self._reporter = reporter
        reporter.progress(f"Looking up {name} on the Hugging Face hub")
        # With nothing to fetch, this resolves the revision and caches the list of files.
        self._folder = self._download([])
        self.commit = self._revision = self._folder.name
        try:
            listing = get_cached_repo_tree(name, repo_type=kind, revision=self.commit)
            self._sizes, self._listed = {file.path: file.size for file in listing}, True
        except errors.CachedRepoTreeNotFoundError:
            # The hub is out of reach, and from_pretrained has fetched single files and no list.
            paths = (path.relative_to(self._folder) for path in self._folder.rglob("*"))
            self._sizes, self._listed = dict.fromkeys(map(str, paths), 0), False
        # Those at the top level.
        self.files = [path for path in self._sizes if "/" not in path]

    def require(self, *alternatives: str) -> None:
        if any(name in self._sizes for name in alternatives):
            return
        lacks = f"no {' or '.join(alternatives)}"
        if not self._listed:
            raise TransientError(
                f"{self._field}: the hub could not be reached, and its cache has {lacks} of "
                f"{self._name}."
            )
        raise InvalidInputError(f"{self._field}: {self._name} has {lacks} at its top level.")

    def fetch(self, *names: str) -> Path:
        """Downloads those of the files that the repository has, and returns its folder."""
        missing = [n for n in names if n in self._sizes and not (self._folder / n).exists()]
        if not missing:
            return self._folder
        self._remove_abandoned_downloads()
        try:
            self._download(missing, self._progress_bar(sum(self._sizes[n] for n in missing)))
        except TransientError:
            if not _REDUNDANT.issuperset(missing) or not (self._folder / "tokenizer.json").exists():
                raise
        return self._folder

    def _download(self, names: list[str], bar: type[tqdm] | None = None) -> Path:
        patterns = [glob.escape(name) for name in names]
        waits = 0
        with self._explained():
            while True:
                try:
                    return Path(
                        snapshot_download(
                            self._name,
                            repo_type=self._kind,
                            revision=self._revision,
                            allow_patterns=patterns,
                            tqdm_class=bar,
                        )
                    )
                except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
                    response, waits = _response_behind(error), waits + 1
                    if response is None or response.status_code != 429 or waits > _MOST_RATE_WAITS:
                        raise
                    seconds = _named_wait(response)
                    words = (
                        f"Waiting {seconds} s, as the hub asks: it limits how often it is called"
                    )
                    self._reporter.send("progress", words)
                    time.sleep(seconds)

    def _remove_abandoned_downloads(self) -> None:
        """A killed download leaves a file that no later one resumes. It is told by its age, since
        a live one's lock may not hold across nodes."""
        for path in (self._folder.parents[1] / "blobs").glob("*.incomplete"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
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
        is_model = self._kind == "model"
        noun = "model" if is_model else "data set"
        neither = (
            f"{field}: {name} is not a local folder, and" if is_model else f"{field}: for {name},"
        )
        try:
            yield
        except errors.HFValidationError:
            raise InvalidInputError(f"{neither} is not a hub name (owner/model) either.") from None
        except errors.RevisionNotFoundError:
            raise InvalidInputError(
                f"{field.rpartition('.')[0]}.revision: {name} has no branch, tag or commit "
                f"{self._revision}."
            ) from None
        except (
            errors.LocalEntryNotFoundError,
            errors.OfflineModeIsEnabled,
            errors.XetDownloadError,
            httpx.HTTPError,
        ) as error:
            response = _response_behind(error)
            status = 0 if response is None else response.status_code
            if errors.GatedRepoError in (type(error), type(error.__cause__)):
                raise InvalidInputError(
                    f"{field}: {name} is gated. Accept its terms on the hub, and give the job a "
                    "token in HF_TOKEN or with `hf auth login`."
                ) from None
            if status == 403:
                raise InvalidInputError(
                    f"{field}: the hub forbids reading {name} (HTTP 403). Accept its terms if it "
                    "is gated, and check that the scope of the token in HF_TOKEN covers it."
                ) from None
            if status in _REFUSALS:
                raise InvalidInputError(
                    f"{neither} the hub has no such {noun} that it will give out (HTTP {status}). "
                    f"Check the spelling; a private {noun} needs a token in HF_TOKEN."
                ) from None
            raise TransientError(
                f"{neither} the hub could not be reached for what its cache lacks: "
                f"{one_line(error.__cause__ or error)}"
            ) from None


def _response_behind(error: BaseException) -> httpx.Response | None:
    refusals = (e for e in (error, error.__cause__) if isinstance(e, errors.HfHubHTTPError))
    return next((refusal.response for refusal in refusals), None)


def _named_wait(response: httpx.Response) -> int:
    if (limit := parse_ratelimit_headers(response.headers)) and limit.remaining == 0:
        return int(limit.reset_in_seconds) + 1
    after = response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else _RATE_WINDOW_SECONDS
