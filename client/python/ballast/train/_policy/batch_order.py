"""Which rows make each batch, and how a batch is cut into ranks and passes."""

from dataclasses import dataclass

_MASK = 2**64 - 1
# The first four words of XXH3's secret.
_SECRET = (0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def mix(*words: int) -> int:
    """64 bits that depend on every word, alike in every process and release."""
    value = 0
    for word in words:
        value = (value + word + 0x9E3779B97F4A7C15) * 0xBF58476D1CE4E5B9 & _MASK
        value = (value ^ value >> 29) * 0x94D049BB133111EB & _MASK
        value ^= value >> 32
    return value


def _xxh3(first: int, second: int, third: int, seed: int) -> int:
    """Of three little-endian words. A script's environment need not have xxhash."""
    value = 24 * 0x9E3779B185EBCA87
    for low, high, place in ((first, second, 0), (second, third, 2)):
        low ^= _SECRET[place] + seed & _MASK
        high ^= _SECRET[place + 1] - seed & _MASK
        value += low * high & _MASK ^ low * high >> 64
    value &= _MASK
    value = (value ^ value >> 37) * 0x165667919E3779F9 & _MASK
    return value ^ value >> 32


@dataclass(frozen=True)
class Order:
    """Every row once in each epoch. The shuffle is part of the checkpoint format."""

    rows: int
    batch_size: int
    seed: int
    shuffle: bool
    # 1 is that of checkpoints which name none.
    version: int = 2

    def size_after(self, rows_seen: int) -> int:
        """Of the next batch, which never spans two epochs."""
        return min(self.batch_size, self.rows - rows_seen % self.rows)

    def row_at(self, place: int) -> int:
        """`place` counts through all epochs."""
        epoch, index = divmod(place, self.rows)
        return self._permute(index, epoch) if self.shuffle else index

    def batches_left(self, epochs: int, rows_seen: int) -> int:
        epoch, first = divmod(rows_seen, self.rows)
        if epoch >= epochs:
            return 0
        whole = ceil_div(self.rows, self.batch_size)
        return ceil_div(self.rows - first, self.batch_size) + (epochs - epoch - 1) * whole

    def _permute(self, index: int, epoch: int) -> int:
        # A Feistel network needs no table, however many rows there are.
        bits = max(4, ceil_div((self.rows - 1).bit_length(), 2))
        mask = (1 << bits) - 1
        while True:
            left, right = index >> bits, index & mask
            for turn in range(6 if self.version == 1 else 8):
                left, right = right, left ^ self._hash(epoch, turn, right) & mask
            index = left << bits | right
            if index < self.rows:
                return index

    def _hash(self, epoch: int, turn: int, half: int) -> int:
        if self.version == 1:
            return mix(mix(self.seed, epoch) + (half << 3) + turn)
        return _xxh3(epoch, turn, half, self.seed)


def cut(batch: range, rank: int, ranks: int, micro_batch: int) -> list[range]:
    """One rank's passes. All ranks have equally many, so the last may be empty."""
    size, larger = divmod(len(batch), ranks)
    begin = rank * size + min(rank, larger)
    share = batch[begin : begin + size + (rank < larger)]
    most = ceil_div(len(batch), ranks)
    return [share[first : first + micro_batch] for first in range(0, most, micro_batch)]
