"""A tiny random instance of any of transformers' causal language models."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

from bench._reference import batch_loss, padded_batch
from bench._service import Record

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_LAYERS = 4
# Far more than any that has been shrunk.
_MOST_PARAMETERS = 30_000_000

# The first pattern that fits the whole of a setting's name gives its value.
_SIZES = {
    r".*vocab_size.*": 256,
    r"(num_hidden|num|n|(num_)?(de|en)coder)_layers?|depth|num_blocks": _LAYERS,
    r"hidden_size(_global)?|(attention|out|output)_hidden_size|d_model|n_embd|lru_width": 32,
    r"emb(ed)?_dim|((in|out)put_)?embedding_(size|dim)|word_embed_proj_dim": 32,
    r"num_(key_value|kv|global_key_value)_heads|kv_n_heads|linear_num_key_heads": 2,
    r"(num|n|(num_)?(de|en)coder)(_attention)?_heads?|linear_num_value_heads|index_n_heads": 4,
    r"(global_|v_|qk_nope_|qk_rope_|linear_key_|linear_value_|index_|swa_|swa_v_)?head_dim": 8,
    r"d_head|kv_channels|rotary_dim": 8,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|[nd]_inner|d_?ff|block_ff_dim": 48,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|laurel_rank|moe_latent_size": 16,
    r"(ssm_)?state_size|mamba_d_state|feed_forward_size": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts": 2,
    r"(mamba_)?n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window|((sliding|attention)_)?window_size|(attention_|mamba_)?chunk_size": 8,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": 512,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*(dropout(_prob|_rate|_p)?|pdrop|layerdrop|jitter_noise)": 0,
    # Else the rows would hardly differ, and a wrong one would pass.
    r"initializer_range|init_std": 0.1,
    r"is_decoder|output_router_logits": True,
}
_MLA = {"num_key_value_heads": 4}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8}
_GEMMA4 = {"per_layer_config": {"1": {"head_dim": 16}, "3": {"head_dim": 16}}}
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 16, "use_mamba_kernels": False}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "hc_lowrank": 8,
}
# For the text model, where shrinking is not enough or the defaults are incomplete.
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_top_k": 2},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "doge": {"output_router_logits": False},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    **dict.fromkeys(["gemma4", "gemma4_text"], _GEMMA4 | {"num_kv_shared_layers": 2}),
    **dict.fromkeys(["gemma4_unified", "gemma4_unified_text"], _GEMMA4),
    "granitemoehybrid": _MAMBA,
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "kimi_linear": {"linear_head_dim": 8, "linear_num_heads": 4, "qk_head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 16, "num_layers": 2},
    "mamba2": {"num_heads": 8},
    "mllama": {"cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    # With 48, two experts tie for a token, and rounding picks one.
    "nemotron_h": {"intermediate_size": 40, "moe_intermediate_size": 40},
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], _INDEXER),
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"mamba_dt_rank": 4},
    "zamba2": _ZAMBA | {"mamba_headdim": 8, "num_key_value_heads": 4, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    layers = next(
        (settings[key] for key in settings if re.fullmatch(r"(num_hidden|num|n)_layers?", key)),
        None,
    )
    small: dict[str, Any] = {}
    for key, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("config") and key != "per_layer_config":
            small[key] = _shrunk(value)
        elif isinstance(value, list) and len(value) == layers:
            # Each kind of layer that there is, twice if there is room.
            kinds = [each for n, each in enumerate(value) if each not in value[:n]]
            small[key] = [size] * _LAYERS if size else (kinds * _LAYERS)[:_LAYERS]
        elif size is not None and isinstance(value, int | float):
            small[key] = type(value)(size)
        elif re.fullmatch(r"(pad|bos|eos|decoder_start)_token_id", key) and value is not None:
            small[key] = 201
        else:
            small[key] = value
    if small.get("kv_lora_rank"):
        small |= _MLA
    return small


def tiny_config(model_type: str, **changes: Any) -> Any:
    cls = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(cls().to_dict())
    text = settings.get("text_config") or settings
    text |= _SPECIAL.get(model_type, {}) | changes
    if "vocabulary_map" in settings:
        settings["vq_config"] |= {"base_channels": 32, "channel_multiplier": [1]}
        settings["vocabulary_map"] = {
            "<image>": 202,
            "<|extra_200|>": 203,
            "<|visual token 000000|>": 204,
        }
    return cls.from_dict(settings)


def auto_class(config: Any) -> Any:
    """That of a whole checkpoint, with any other towers."""
    has_towers = config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    return (
        transformers.AutoModelForMultimodalLM if has_towers else transformers.AutoModelForCausalLM
    )


def save_tiny_model(folder: Path, model_type: str, **changes: Any) -> Path:
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        size = auto_class(config).from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    # Weights of 0 and 1 would hide their being left out.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim < 2 or not parameter.any():
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


def load_tiny_model(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    # The fused attention would drop a soft cap.
    model, report = auto_class(config).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def plain_loss(model: Any, rows: list[Record]) -> Any:
    """The model's own, except that some expect labels that have been shifted already."""
    batch = padded_batch(rows)
    labels = batch.pop("labels")[:, 1:]
    output = model(**batch, use_cache=False)
    if isinstance(output.get("aux_loss"), torch.Tensor):
        return batch_loss(model, rows)
    logits = output.logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
