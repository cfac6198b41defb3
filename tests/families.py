"""Tiny transformers models with weights that make mistakes show."""

import copy

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, StaticCache

from tests.harness import DEVICE

VOCABULARY = 96
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 3e-7,
    "initializer_range": 0.12,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 80},
    # With every expert in use, a rounding error cannot change the routing.
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "qwen3_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    },
    "mistral": {},
    "gemma3_text": {"query_pre_attn_scalar": 16},
    "phi3": {"num_key_value_heads": 4},
    "glm4": {},
    "olmo2": {},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 16},
}

# Models of other kinds, which only their own passes are tried on.
_MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
_LATENT |= {"num_key_value_heads": 4, "head_dim": 8, "n_routed_experts": 2, **_MOE}
DEEPSEEK = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK |= {"qk_rope_head_dim": 64, "head_dim": 64}
_OTHERS = {
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v2": {**_LATENT, "q_lora_rank": None, "first_k_dense_replace": 9},
    "deepseek_v3": {**_LATENT, "q_lora_rank": 24, "n_group": 1, "topk_group": 1},
    "minimax": {"num_local_experts": 2, "num_experts_per_tok": 2, "block_size": 4},
}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
_DELTA |= {"linear_value_head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
_OTHERS |= {
    "qwen3_5_text": _DELTA,
    "qwen3_next": {**_DELTA, "mlp_only_layers": [0, 1]},
    "olmo_hybrid": {**_DELTA, "linear_allow_neg_eigval": True},
    "kimi_linear": {
        **_LATENT, "layer_types": _DELTA["layer_types"], "mlp_layer_types": ["dense"] * 2,
        "linear_num_heads": 4, "linear_head_dim": 16, "q_lora_rank": None,
    },
    "mamba2": {"num_heads": 8, "n_groups": 2, "state_size": 8, "chunk_size": 4},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8, "mamba_head_dim": 16,
        "n_groups": 2, "ssm_state_size": 16, "chunk_size": 4,
    },
}  # fmt: skip


def tiny_model(family, layers=2, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    settings = {
        **_SIZES,
        **(FAMILIES | _OTHERS).get(family, {}),
        "num_hidden_layers": layers,
        **changes,
    }
    auto = AutoModel if family == "qwen3_vl_text" else AutoModelForCausalLM
    # Not `model.to(dtype)`: RoPE's frequencies stay in float32, as in a loaded model.
    model = auto.from_config(AutoConfig.for_model(family, **settings), dtype=dtype)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norm weights and biases start out constant.
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE).eval()


def in_float64(model):
    exact = copy.deepcopy(model).double()
    if hasattr(exact.config, "num_experts_per_tok"):
        exact.set_experts_implementation("eager")  # The grouped product has no float64.
    return exact


def static_cache(model, batch, slots=24):
    cache, config = StaticCache(model.config, max_cache_len=slots), model.config
    if hasattr(config, "kv_lora_rank"):
        widths = (config.kv_lora_rank, config.qk_rope_head_dim)
        for layer in cache.layers:
            layer.lazy_initialization(
                *(model.lm_head.weight.new_empty(batch, 1, 0, n) for n in widths)
            )
        return cache
    cache.early_initialization(
        batch, config.num_key_value_heads, config.head_dim, model.dtype, DEVICE
    )
    return cache


def run_steps(forward, model, ids, lengths, mask=None, static=True):
    """The outputs for `ids`, fed to a cache `lengths` tokens at a time."""
    cache, outputs, start = static_cache(model, len(ids)) if static else None, [], 0
    for length in lengths:
        extra = {} if mask is None else {"attention_mask": mask[:, : start + length].clone()}
        if model.config.model_type == "qwen3_vl_text":  # Three different rows of positions.
            steps = torch.arange(start, start + length, device=DEVICE).expand(len(ids), -1)
            extra["position_ids"] = torch.stack((steps, 2 * steps + 1, 30 - steps))
        piece = ids[:, start : start + length].clone(memory_format=torch.contiguous_format)
        result = forward(piece, past_key_values=cache, **extra)
        outputs.append(result[0].clone())
        cache = cache if static else result.past_key_values
        start += length
    return torch.cat(outputs, 1)
