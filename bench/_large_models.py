"""Folders with the shapes of published models. Their weights are zeros, and take no disk."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

from bench._service import Record

_LLAMA_3 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
CONFIGS: dict[str, Record] = {
    "8B": dict(zip(_KEYS, (4096, 14336, 32, 32), strict=True)) | _LLAMA_3 | {"dtype": "bfloat16"},
    "13B": dict(zip(_KEYS, (5120, 13824, 40, 40), strict=True))
    | {
        "vocab_size": 32000,
        "num_key_value_heads": 40,
        "max_position_embeddings": 4096,
        "dtype": "float16",
    },
    "70B": dict(zip(_KEYS, (8192, 28672, 80, 64), strict=True)) | _LLAMA_3 | {"dtype": "bfloat16"},
}


def _shapes(config: Record) -> Iterator[tuple[str, list[int]]]:
    hidden, inner, layers, heads = (config[key] for key in _KEYS)
    keys = hidden // heads * config["num_key_value_heads"]
    yield "model.norm", [hidden]
    for table in ("model.embed_tokens", "lm_head"):
        yield table, [config["vocab_size"], hidden]
    block = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [hidden, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    for layer in range(layers):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in block.items())


def save_config(folder: Path, name: str, **settings: object) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", "tie_word_embeddings": False} | CONFIGS[name] | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_model(folder: Path, name: str, **settings: object) -> Path:
    config = json.loads((save_config(folder, name, **settings) / "config.json").read_text())
    dtype = {"bfloat16": "BF16", "float16": "F16"}[config["dtype"]]
    header, end = {}, 0
    for module, shape in _shapes(config):
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"{module}.weight"] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    return folder
