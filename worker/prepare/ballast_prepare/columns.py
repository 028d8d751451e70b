"""Tells a row's shape by its columns, after applying data.columns."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from .errors import BadRowError, InvalidInputError
from .reports import Json


@dataclass(frozen=True)
class Shape:
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "/".join(self.required)


# Each is 1 at the targets.
MASKS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
_OF_CHATS = ("system", "tools", "functions", "history", "weight")

# The first that fits wins: data sets often carry a `text` or `prompt` made from the rest.
SHAPES = (
    Shape(("input_ids",), ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)),
    Shape(("messages",), _OF_CHATS),
    Shape(("conversations",), _OF_CHATS),
    Shape(("prompt", "completion"), (*_OF_CHATS, "label")),
    Shape(("instruction", "output"), (*_OF_CHATS, "input")),
    Shape(("text",)),
)
_KNOWN = sorted({name for shape in SHAPES for name in shape.required + shape.optional})


def normal(name: str) -> str:
    """A column's name without the differences of case and spacing that people don't see."""
    return "_".join(name.replace("\ufeff", "").casefold().replace("-", " ").split())


class Columns:
    """data.columns: from the names that Ballast knows to those in the files."""

    def __init__(self, renames: dict[str, str]) -> None:
        self.renames = {normal(known): source for known, source in renames.items()}
        for known in self.renames:
            if known not in _KNOWN:
                near = difflib.get_close_matches(known, _KNOWN, n=1)
                hint = f"Did you mean {near[0]}? " if near else ""
                raise InvalidInputError(
                    f"data.columns: {known} is not a column that Ballast knows. {hint}The keys "
                    f"are Ballast's names ({', '.join(_KNOWN)}) and the values are the file's."
                )

    def for_file(self, names: Iterable[str]) -> "FileColumns":
        """Renames apply to the files whose header or first row has one of their columns."""
        present = set(map(normal, names))
        applies = any(normal(source) in present for source in self.renames.values())
        return FileColumns(self.renames, applies)


class FileColumns:
    def __init__(self, renames: dict[str, str], applies: bool) -> None:
        self._unmet = {} if applies else renames
        self.renames = renames if applies else {}
        taken = set(map(normal, self.renames.values()))
        self._sources = {known: known for known in _KNOWN if known not in taken}
        self._sources |= {known: normal(source) for known, source in self.renames.items()}
        self._shapes = [
            shape for shape in SHAPES if self.renames.keys() & set(shape.required)
        ] or list(SHAPES)

    def uses(self, name: str) -> bool:
        return normal(name) in self._sources.values()

    def fits(self, names: list[str]) -> bool:
        return bool(self._shapes_of(self._known(dict.fromkeys(map(normal, names), ""))))

    def select(self, row: Json) -> tuple[list[Shape], Json]:
        """The shapes that fit, best first, and the cells under Ballast's names, less nulls."""
        cells = self._known(row)
        shapes = self._shapes_of(cells)
        if not shapes:
            nulls = [name for name, value in row.items() if value is None and self.uses(name)]
            raise BadRowError(f'"{nulls[0]}" is null.' if nulls else self.explain(list(row)))
        return shapes, cells

    def explain(self, names: list[str]) -> str:
        """Why columns with these names make no row."""
        found = "the columns are " + (", ".join(f'"{name[:40]}"' for name in names[:20]) or "none")
        present = set(map(normal, names))
        for known, source in (self.renames or self._unmet).items():
            if normal(source) not in present:
                return f'there is no "{source}", which data.columns.{known} names; {found}.'
        for shape in self._shapes:
            missing = [name for name in shape.required if self._sources.get(name) not in present]
            if 0 < len(missing) < len(shape.required):
                return (
                    f'there is no "{missing[0]}" for {shape.name} rows; {found}. '
                    "If it has another name, give that in data.columns."
                )
        return (
            f"{found}, and a row needs one of: {', '.join(shape.name for shape in SHAPES)}. "
            "Give other names in data.columns, as in {prompt: question, completion: answer}."
        )

    def check_distinct(self, names: Iterable[str]) -> None:
        seen = set()
        for name in filter(self.uses, names):
            if normal(name) in seen:
                raise BadRowError(f'two columns are named "{name.strip()}". Rename one.')
            seen.add(normal(name))

    def _known(self, row: Json) -> Json:
        by_name = {normal(name): value for name, value in row.items()}
        if len(by_name) < len(row):
            self.check_distinct(row)
        return {
            known: by_name[source]
            for known, source in self._sources.items()
            if by_name.get(source) is not None
        }

    def _shapes_of(self, cells: Json) -> list[Shape]:
        return [shape for shape in self._shapes if all(name in cells for name in shape.required)]
