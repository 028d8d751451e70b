"""Shows a checkpoint that bitsandbytes has quantised as if it held the dequantised tensors.

That is for conversions and for other towers. The engine reads the rest itself.
"""

import json
import math
from typing import Any

import torch

_STATE = ".quant_state.bitsandbytes__nf4"
_PARTS = (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", _STATE)
_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class _Matrix:
    """With the methods of safetensors' files and slices that Files calls."""

    def __init__(self, key: str, files: dict[str, Any]) -> None:
        self._key, self._files = key, files
        self._state = json.loads(self._part(_STATE).numpy().tobytes())

    def _part(self, leaf: str) -> torch.Tensor:
        return self._files[self._key + leaf].get_tensor(self._key + leaf)

    def get_slice(self, _key: str) -> "_Matrix":
        return self

    def get_shape(self) -> list[int]:
        return list(self._state["shape"])

    def get_dtype(self) -> str:
        return _TYPES[self._state["dtype"]]

    def get_tensor(self, _key: str) -> torch.Tensor:
        state, scales = self._state, self._part(".absmax")
        if "nested_offset" in state:
            nested = self._part(".nested_absmax").repeat_interleave(state["nested_blocksize"])
            fractions = self._part(".nested_quant_map")[scales.int()]
            scales = fractions * nested[: len(scales)] + state["nested_offset"]
        pairs, count = self._part("").flatten().view(torch.uint8), math.prod(state["shape"])
        levels = self._part(".quant_map")[torch.stack([pairs >> 4, pairs & 15], 1).flatten().int()]
        values = levels[:count] * scales.repeat_interleave(state["blocksize"])[:count]
        return values.view(state["shape"]).to(getattr(torch, state["dtype"]))


def dequantized(files: dict[str, Any]) -> dict[str, Any]:
    """Both have, for each tensor's key, the file that holds it."""
    keys = [key.removesuffix(_STATE) for key in files if key.endswith(_STATE)]
    parts = {key + leaf for key in keys for leaf in _PARTS}
    plain = {key: file for key, file in files.items() if key not in parts}
    return plain | {key: _Matrix(key, files) for key in keys}


def is_quantized(file: Any) -> bool:
    return isinstance(file, _Matrix)
