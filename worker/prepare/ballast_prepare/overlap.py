"""Keeps validation rows out of training. Beside each token set, PATH.examples holds the identity of
each row and text file that went into it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def identities_in(token_set: str) -> NDArray[np.uint64]:
    return np.fromfile(f"{token_set}.examples", "<u8")


def write_identities(token_set: Path, identities: bytes) -> None:
    Path(f"{token_set}.examples").write_bytes(identities)


def shared_by(first: str, second: str) -> list[int]:
    return [int(each) for each in np.intersect1d(identities_in(first), identities_in(second))]
