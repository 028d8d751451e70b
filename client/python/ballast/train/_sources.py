"""What a run goes on from: a checkpoint that it wrote, or a snapshot in memory or on disk."""

import mmap
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from ballast.train import _shard
from ballast.train._errors import SetupError
from ballast.train._link import Link
from ballast.train._ranks import Ranks
from ballast.train._shard import Piece
from ballast.train._slot import Slot
from ballast.train._state import HEADER_FILE


@dataclass
class State:
    """What one rank saves. A module's extra state is among the tensors, whatever its type."""

    tensors: dict[str, Any]
    objects: dict[str, Any]


class Source(Protocol):
    """All ranks make the same calls."""

    # For people.
    name: str

    def header(self) -> str:
        """The text of ballast.json."""

    def tensors(self) -> dict[str, torch.Tensor]:
        """On the meta device: their whole shapes, and types."""

    def objects(self, *keys: str) -> list[Any]: ...

    def load(self, tensors: dict[str, Any]) -> None:
        """In place."""


def objects_key(rank: int) -> str:
    return f"objects-{rank}"


def open_folder(folder: Path, ranks: Ranks) -> Source:
    if (folder / HEADER_FILE).exists():
        return DcpFolder(folder, ranks)
    shards = [_shard.pieces_in(_map(file)) for file in folder.glob("rank-*.safetensors")]
    if not shards:
        raise SetupError(f"{folder} has no {HEADER_FILE}, so ballast.train did not write it.")
    return Shards(str(folder), (entry for shard in shards for entry in shard.items()))


def open_snapshot(link: Link, ranks: Ranks) -> Source:
    """A rank has its own pieces, and gets each tensor that is not sharded from the rank with it."""
    snapshot = link.start["snapshot"]
    slot = next(slot for slot in map(Slot, link.slots) if slot.holds(snapshot))
    pieces = _shard.pieces_in(slot.shard())
    whole = {k: (v.whole_shape, v.tensor.dtype) for k, v in pieces.items() if not v.sharded}
    for owner, some in enumerate(ranks.gather(whole) if ranks.count > 1 else ()):
        for key, (shape, dtype) in some.items():
            if owner != ranks.rank:
                pieces[key] = Piece.of(torch.empty(shape, dtype=dtype, device="cpu"))
            if (tensor := pieces[key].tensor).numel():
                dist.broadcast(tensor.view(-1).view(torch.uint8), owner, ranks.group)
    return Shards(f"the snapshot of step {snapshot['state']['step']}", pieces.items())


class DcpFolder:
    """A torch.distributed.checkpoint. Each object is a tensor of the bytes of torch.save."""

    def __init__(self, folder: Path, ranks: Ranks) -> None:
        self.name = str(folder)
        self.folder = folder
        self._ranks = ranks

    def header(self) -> str:
        return (self.folder / HEADER_FILE).read_text()

    def tensors(self) -> dict[str, torch.Tensor]:
        stored = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        return {
            key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            for key, entry in stored.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def objects(self, *keys: str) -> list[Any]:
        stored = self.tensors()
        packed = {key: torch.empty_like(stored[key], device="cpu") for key in keys}
        self.load(packed)
        return [_shard.unpack(_shard.as_bytes(packed[key])) for key in keys]

    def load(self, tensors: dict[str, Any]) -> None:
        self._call(dcp.load, tensors, checkpoint_id=self.folder)

    def save(self, state: State) -> None:
        packed = {key: _shard.as_tensor(_shard.pack(each)) for key, each in state.objects.items()}
        # Whoever commits the checkpoint syncs it.
        writer = dcp.FileSystemWriter(self.folder, sync_files=False)
        self._call(dcp.save, state.tensors | packed, storage_writer=writer)

    def _call(self, function: Callable[..., Any], state: dict[str, Any], **options: Any) -> None:
        group = self._ranks.group
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                function(state, process_group=group, no_dist=group is None, **options)
        except dcp.CheckpointException as error:  # Which is no Exception, and buries the cause.
            cause, _ = next(iter(error.failures.values()))
            raise cause from None


class Shards:
    """A snapshot's pieces. They load on any number of ranks that can see them."""

    def __init__(self, name: str, pieces: Iterable[tuple[str, Piece]]) -> None:
        self.name = name
        self._pieces: dict[str, dict[Any, Piece]] = {}
        for key, piece in pieces:
            # Replicas of a piece count once.
            self._pieces.setdefault(key, {})[piece.offsets, piece.tensor.shape] = piece
        self._objects: dict[str, Any] = {}
        rank = 0
        while packed := self._pieces.pop(objects_key(rank), None):
            (piece,) = packed.values()
            self._objects = _shard.unpack_padded(piece.tensor) | self._objects
            rank += 1

    def header(self) -> str:
        return str(self._objects[HEADER_FILE])

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            key: torch.empty(piece.whole_shape, dtype=piece.tensor.dtype, device="meta")
            for key, pieces in self._pieces.items()
            for piece in pieces.values()
        }

    def objects(self, *keys: str) -> list[Any]:
        return [self._objects[key] for key in keys]

    def load(self, tensors: dict[str, Any]) -> None:
        for key, tensor in tensors.items():
            if key in self._objects:
                tensors[key] = self._objects[key]
            elif not _fill(Piece.of(tensor), self._pieces.get(key, {})):
                raise SetupError(f"{self.name} does not hold {key} as the script has it.")


def _fill(room: Piece, pieces: Mapping[Any, Piece]) -> bool:
    fitting = (each for each in pieces.values() if each.whole_shape == room.whole_shape)
    return bool(sum(map(room.fill_from, fitting)) == room.tensor.numel())


def _map(path: Path) -> torch.Tensor:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=torch.uint8)
