"""Attention within each of the rows that lie end to end, so that none is computed between them."""

import itertools
import sys
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

NAME = "packed_rows"
# Tensors among a model's keywords that do not depend on where a row lies, or are not read.
_HARMLESS = ("s_aux", "position_ids", "cache_position")


class Rows:
    """Of the pass that is under way."""

    lengths: list[int]
    # The model's class takes PyTorch's fused attention.
    fuses: bool


def _mask(*, local_size: int | None = None, **options: Any) -> torch.Tensor | None:
    """That of the longest row, whose corner serves the others. None if it is only causal."""
    longest = max(Rows.lengths)
    if not options.get("use_vmap") and (local_size is None or local_size >= longest):
        return None
    start = sum(Rows.lengths[: Rows.lengths.index(longest)])
    options |= {"q_length": longest, "kv_length": longest, "q_offset": start, "kv_offset": start}
    return sdpa_mask(**options | {"allow_is_causal_skip": False})


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The three are [1, heads, tokens, size], and the result [1, tokens, heads, size]."""
    for name, option in options.items():
        if isinstance(option, torch.Tensor) and option.dim() > 0 and name not in _HARMLESS:
            raise RuntimeError(f"its attention takes {name}")
    if attention_mask is not None and attention_mask.dtype != torch.bool:
        raise RuntimeError("its attention has a mask of its own")
    fuses = Rows.fuses and options.get("softcap") is None and options.get("s_aux") is None
    attend = (
        sdpa_attention_forward
        if fuses
        else sys.modules[type(module).__module__].eager_attention_forward
    )
    # Neighbours of one length make one call.
    runs = [(len(list(rows)), length) for length, rows in itertools.groupby(Rows.lengths)]
    sizes = [count * length for count, length in runs]
    results = []
    for (count, length), *parts in zip(
        runs,
        *(
            each.squeeze(0).split(sizes, 1) if len(runs) > 1 else [each.squeeze(0)]
            for each in (query, key, value)
        ),
        strict=True,
    ):
        mask = None if attention_mask is None else attention_mask[..., :length, :length]
        if mask is None and 0 < (window := options.get("sliding_window") or 0) < length:
            mask = query.new_ones((1, 1, length, length), dtype=torch.bool).tril().triu(1 - window)
        if not fuses:
            if mask is None:
                mask = query.new_ones((1, 1, length, length), dtype=torch.bool).tril()
            mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
        rows = (each.unflatten(1, (count, length)).transpose(0, 1) for each in parts)
        results.append(attend(module, *rows, mask, **options)[0].flatten(0, 1))
    return (torch.cat(results) if len(results) > 1 else results[0]).unsqueeze(0), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
