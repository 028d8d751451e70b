"""One rank's part of a snapshot: a safetensors file, which says where its pieces belong."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ballast.train._precision import local

_TYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
# As torch.distributed.checkpoint's HuggingFaceStorageReader wants it.
_SHARDING = "DCP_SHARDING_INFO"
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Piece:
    """What one rank has of a tensor."""

    tensor: torch.Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]
    # Whether every rank has its own piece. Otherwise one rank's stands for all.
    sharded: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Piece":
        if not isinstance(tensor, DTensor):
            return Piece(tensor.detach(), (0,) * tensor.dim(), tuple(tensor.shape), sharded=False)
        (chunk,) = tensor.__create_chunk_list__()
        return Piece(elements(tensor), tuple(chunk.offsets), tuple(tensor.shape), sharded=True)

    def fill_from(self, other: "Piece") -> int:
        """Copies what the two have in common, and returns how many elements that is."""
        ours, theirs = self.tensor, other.tensor
        for dim, (mine, its) in enumerate(zip(self.offsets, other.offsets, strict=True)):
            begin = max(mine, its)
            length = min(mine + ours.size(dim), its + theirs.size(dim)) - begin
            if length <= 0:
                return 0
            ours = ours.narrow(dim, begin - mine, length)
            theirs = theirs.narrow(dim, begin - its, length)
        ours.copy_(theirs)
        return int(ours.numel())


def elements(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's, outside autograd."""
    with torch.no_grad():
        return local(tensor).detach()


def check_storable(key: str, tensor: torch.Tensor) -> None:
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if not plain or tensor.dtype not in _TYPE_NAMES:
        raise TypeError(f"{key} is a {type(tensor).__name__} of {tensor.dtype}, {tensor.layout}")


def plan(pieces: Mapping[str, Piece]) -> tuple[bytes, int]:
    """The beginning of the file that holds them, and the length of all of it."""
    places = {
        key: {"saved_offsets": each.offsets, "shape": each.whole_shape, "sharded": each.sharded}
        for key, each in pieces.items()
    }
    header: dict[str, Any] = {"__metadata__": {"format": "pt", _SHARDING: json.dumps(places)}}
    end = 0
    tensors = ((key, each.tensor) for key, each in pieces.items())
    # The format allows no gaps, and in this order none is needed for alignment.
    for key, tensor in sorted(tensors, key=lambda e: (e[1].nbytes % 8 > 0, -e[1].itemsize)):
        begin, end = end, end + tensor.nbytes
        dtype = _TYPE_NAMES[tensor.dtype]
        header[key] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return _with_length(text), _LENGTH_BYTES + len(text) + end


def pieces_in(file: torch.Tensor) -> dict[str, Piece]:
    """Views of a file's bytes."""
    text = _before_padding(file)
    header, data = json.loads(text), file[_LENGTH_BYTES + len(text) :]
    places = json.loads(header.pop("__metadata__")[_SHARDING])
    pieces = {}
    for key, entry in header.items():
        tensor = data[slice(*entry["data_offsets"])].view(_TYPES[entry["dtype"]])
        place = places[key]
        where = tuple(place["saved_offsets"]), tuple(place["shape"])
        pieces[key] = Piece(tensor.view(entry["shape"]), *where, place["sharded"])
    return pieces


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    # Whatever was saved must load, such as a rate from NumPy. DCP's metadata is a pickle anyway.
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def pack_padded(value: Any) -> torch.Tensor:
    """Its length is a power of two, so it seldom changes the file's layout."""
    data = _with_length(pack(value))
    return as_tensor(data.ljust(1 << len(data).bit_length(), b"\0"))


def unpack_padded(tensor: torch.Tensor) -> Any:
    return unpack(_before_padding(tensor))


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)


def _with_length(data: bytes) -> bytes:
    return len(data).to_bytes(_LENGTH_BYTES, "little") + data


def _before_padding(tensor: torch.Tensor) -> bytes:
    length = int.from_bytes(as_bytes(tensor[:_LENGTH_BYTES]), "little")
    return as_bytes(tensor[_LENGTH_BYTES : _LENGTH_BYTES + length])
