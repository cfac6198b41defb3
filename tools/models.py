"""The model shapes that benchmarks and tuning use. Weights are random."""

import json
from pathlib import Path
from typing import Any

SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 0.707}
_YARN |= {"mscale_all_dim": 0.707, "original_max_position_embeddings": 4096}
LATENT_SHAPES: dict[str, dict[str, Any]] = {
    "deepseek-v2-lite": {
        **_LATENT, "model_type": "deepseek_v2", "hidden_size": 2048, "intermediate_size": 10944,
        "num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16,
        "q_lora_rank": None, "vocab_size": 102400, "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2,
        "num_experts_per_tok": 6, "n_group": 1, "topk_group": 1, "rope_parameters": _YARN,
    },
    "deepseek-v3": {  # Its first three layers have no experts.
        **_LATENT, "model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 3, "num_attention_heads": 128, "num_key_value_heads": 128,
        "q_lora_rank": 1536, "vocab_size": 129280,
    },
}  # fmt: skip
MOE_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {  # 12 of its 48 layers.
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 12,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss", "num_hidden_layers": 1, "num_local_experts": 32,
        "layer_types": ["full_attention"],  # The benchmarks cannot rewind a sliding cache.
    },
}  # fmt: skip
OTHER_SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "bloom-1b7": {"model_type": "bloom", "hidden_size": 2048, "n_head": 16},
    "gemma-4": {"model_type": "gemma4_text", "layer_types": ["full_attention"] * 2},
}
"""Weights stored as [inputs, outputs], ALiBi beside a mask, and heads of 512."""
_MIXTURE_GIGABYTES = {"deepseek-v2-lite": 31.5, "qwen3-30b-a3b": 16.5}
HEADLINE = ("qwen3-0.6b", "llama-3.2-1b", "qwen3-8b")


def linears(model: str) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each linear layer, with siblings counted together."""
    shape = SHAPES[model]
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    q, kv = (shape[f"num_{kind}_heads"] * shape["head_dim"] for kind in ("attention", "key_value"))
    return {
        "qkv": (q + 2 * kv, hidden),
        "out": (hidden, q),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
        "head": (shape["vocab_size"], hidden),
    }


def weight_bytes(model: str) -> int:
    """What one decode step must read, in 16-bit weights."""
    sizes = {name: 2 * n * k for name, (n, k) in linears(model).items()}
    head = sizes.pop("head")
    return head + SHAPES[model]["num_hidden_layers"] * sum(sizes.values())


def gigabytes(model: str) -> float:
    """About the size of the weights, in 16 bits."""
    return _MIXTURE_GIGABYTES.get(model) or 1.1 * weight_bytes(model) / 1e9


def cache_bytes(model: str) -> int:
    """For one token, in 16 bits."""
    if model in LATENT_SHAPES:
        shape = LATENT_SHAPES[model]
        return 2 * shape["num_hidden_layers"] * (shape["kv_lora_rank"] + shape["qk_rope_head_dim"])
    shape = (SHAPES | MOE_SHAPES)[model]
    return 4 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]


def config(model: str, layers: int | None = None) -> Any:
    from transformers import AutoConfig

    known = SHAPES | LATENT_SHAPES | MOE_SHAPES | OTHER_SHAPES
    shape = {**known[model], "max_position_embeddings": 16384}
    return AutoConfig.for_model(**shape | ({"num_hidden_layers": layers} if layers else {}))
