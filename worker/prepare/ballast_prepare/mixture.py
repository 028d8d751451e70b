"""Joins the token sets of data.sources into one, which says where each begins."""

import shutil
from pathlib import Path

from .cache import Cache, digest
from .reports import Json
from .token_sets import DATE_FILE

_ROWS_AT_ONCE = 1 << 20
_SUMMED = ("rows", "tokens", "target_tokens", "truncated_rows", "rows_without_targets")
_GREATEST = ("longest_row", "most_targets", "largest_id")


def join(sets: dict[str, Json], file_counts: dict[str, int], cache: Cache) -> Json:
    """Both are by the source's name. A source's weight is its number of rows."""
    paths = [Path(each["path"]) for each in sets.values()]
    has_labels = any(each["has_labels"] for each in sets.values())

    def make(folder: Path) -> Json:
        tokens = files = 0
        for name, each in sets.items():
            ours, theirs = folder / "tokens", each["path"]
            _append(f"{theirs}.ids", f"{ours}.ids")
            if has_labels:
                _append(f"{theirs}.{'labels' if each['has_labels'] else 'ids'}", f"{ours}.labels")
            _append_shifted(f"{theirs}.rows", f"{ours}.rows", [tokens, 0, 0])
            _append_shifted(f"{theirs}.places", f"{ours}.places", [files, 0])
            tokens += Path(f"{theirs}.ids").stat().st_size // 4
            files += file_counts[name]
            if (date := Path(theirs).with_name(DATE_FILE)).is_file():
                shutil.copyfile(date, folder / DATE_FILE)
        return {}

    # As for one set: the first digest stands for the content, and the second for the rules.
    content = digest(list(sets), [(path.parent.name.split("-")[1], path.name) for path in paths])
    rules = digest([path.parent.name for path in paths])[:12]
    entry, _ = cache.get(f"tokens-{content}-{rules}", make)
    return {
        "path": str(entry / "tokens"),
        "format_version": next(iter(sets.values()))["format_version"],
        "has_labels": has_labels,
        **{key: str(sum(int(each[key]) for each in sets.values())) for key in _SUMMED},
        **{key: max(each[key] for each in sets.values()) for key in _GREATEST},
        "sources": [
            {"name": name, "rows": each["rows"], "weight": each["rows"]}
            for name, each in sets.items()
        ],
    }


def _append(source: str, target: str) -> None:
    with Path(source).open("rb") as read, Path(target).open("ab") as written:
        shutil.copyfileobj(read, written)


def _append_shifted(source: str, target: str, shifts: list[int]) -> None:
    import numpy as np  # A cache hit needs none.

    with Path(source).open("rb") as read, Path(target).open("ab") as written:
        while len(entries := np.fromfile(read, "<i8", _ROWS_AT_ONCE * len(shifts))):
            written.write((entries.reshape(-1, len(shifts)) + shifts).astype("<i8").tobytes())
