"""What a job asks of its data."""

from dataclasses import dataclass

from .cache import digest
from .columns import Columns
from .tokenizer_source import TokenizerSource

# What plain text is cut into, where the job does not say.
_TEXT_LENGTH = 1024
# The most that data.sequence_length may be.
_LONGEST_ROW = 1 << 24


@dataclass
class Settings:
    """All that decides the tokens, besides the files."""

    tokenizer: TokenizerSource
    # Jinja source, or None for the tokenizer's own; and data.template, for messages.
    template: str | None
    template_name: str
    columns: Columns
    sequence_length: int | None
    overlap: int
    vocabulary: int | None
    # The model's, in tokens.
    context: int | None
    # What a template takes for today, in ISO form; empty if none asks.
    date: str

    @property
    def row_length(self) -> int:
        return self.sequence_length or min(self.context or _LONGEST_ROW, _LONGEST_ROW)

    @property
    def text_length(self) -> int:
        return self.sequence_length or min(self.row_length, _TEXT_LENGTH)

    def fingerprint(self) -> str:
        """Of what the job asks for. checkpoint.resume_from knows the same data by it, in the
        checkpoints of every release, so its form must stay."""
        return digest(
            self.tokenizer.fingerprint,
            self.template,
            self.columns.renames,
            [self.row_length, self.overlap, self.vocabulary],
            [1, 1],
        )
