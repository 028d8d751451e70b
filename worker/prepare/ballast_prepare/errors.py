"""The two ways in which preparation fails, and the limits on input."""

# In characters. They bound memory whatever a file holds.
MAX_ROW = 16 * 1024 * 1024
MAX_HEADER = 64 * 1024
MAX_TEMPLATE = 1024 * 1024

ROW_TOO_LARGE = f"the row is over the limit of {MAX_ROW:,} characters."


class InvalidInputError(Exception):
    """The user has to change something. The message names the field, or the file and line."""


class BadRowError(Exception):
    """Invalid input, raised by code that leaves it to its caller to name the file and line."""


class TransientError(Exception):
    """Not the user's doing, and a retry may pass."""


def one_line(error: BaseException) -> str:
    """A library's message, made fit to quote in ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
