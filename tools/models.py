"""The model shapes that benchmarks and tuning use. Weights are random."""

import json
from pathlib import Path
from typing import Any

SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())


def _like(model: str, hidden: int, inner: int, layers: int, heads: int) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    return SHAPES[model] | sizes | {"num_attention_heads": heads, "head_dim": 128}


DENSE_SHAPES = SHAPES | {
    "llama-3.2-3b": _like("llama-3.2-1b", 3072, 8192, 28, 24),
    "qwen3-14b": _like("qwen3-8b", 5120, 17408, 40, 40),
    "qwen3-32b": _like("qwen3-8b", 5120, 25600, 64, 64),
}
"""With three that are not tuned for."""
_QWEN_3_5 = {
    "model_type": "qwen3_5_text", "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 248320,
    "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    },
}  # fmt: skip
HYBRID_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-4b": {
        **_QWEN_3_5, "hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32,
        "num_attention_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": True,
    },
    "qwen3.5-27b": {
        **_QWEN_3_5, "hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64,
        "num_attention_heads": 24, "linear_num_value_heads": 48,
    },
    "nemotron-h-8b": {
        "model_type": "nemotron_h", "hidden_size": 4096, "vocab_size": 131072,
        "num_hidden_layers": 52, "mamba_num_heads": 128, "mamba_head_dim": 64,
        "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
    },
}  # fmt: skip
_STATE_BYTES = {"qwen3.5-4b": 32 * 2**21, "qwen3.5-27b": 96 * 2**21, "nemotron-h-8b": 56 * 2**21}
"""A float32 state for each mixer, and as much for each attention layer: vLLM's pages are alike."""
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
        "hidden_size": 2880, "vocab_size": 201088, "num_key_value_heads": 8, "head_dim": 64,
        "layer_types": ["full_attention"],  # The benchmarks cannot rewind a sliding cache.
    },
}  # fmt: skip
OTHER_SHAPES: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "bloom-1b7": {"model_type": "bloom", "hidden_size": 2048, "n_head": 16},
    "gemma-4": {"model_type": "gemma4_text", "layer_types": ["full_attention"] * 2},
}
"""Weights stored as [inputs, outputs], ALiBi beside a mask, and heads of 512."""
_KNOWN = DENSE_SHAPES | HYBRID_SHAPES | LATENT_SHAPES | MOE_SHAPES | OTHER_SHAPES
_GIGABYTES = {"deepseek-v2-lite": 31.5, "qwen3-30b-a3b": 16.5, "gpt-oss-20b": 4.0}
_GIGABYTES |= {"qwen3.5-4b": 8.5, "qwen3.5-27b": 54, "nemotron-h-8b": 16.5}
HEADLINE = ("qwen3-0.6b", "llama-3.2-1b", "qwen3-8b")


def linears(model: str) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each linear layer, with siblings counted together."""
    shape = DENSE_SHAPES[model]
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
    return head + DENSE_SHAPES[model]["num_hidden_layers"] * sum(sizes.values())


def embedding_gigabytes(model: str, tied: bool = False) -> float:
    """With the output head."""
    shape = _KNOWN[model]
    copies = 1 if tied or shape.get("tie_word_embeddings") else 2
    return copies * 2 * shape["vocab_size"] * shape["hidden_size"] / 1e9


def gigabytes(model: str, layers: int | None = None) -> float:
    """About the size of the weights, in 16 bits."""
    whole = _GIGABYTES.get(model) or 1.1 * weight_bytes(model) / 1e9
    ends, usual = embedding_gigabytes(model), _KNOWN[model]["num_hidden_layers"]
    return ends + (whole - ends) * (layers or usual) / usual


def cache_bytes(model: str, layers: int | None = None) -> int:
    """For one token, in 16 bits."""
    shape = _KNOWN[model]
    layers = layers or shape["num_hidden_layers"]
    if model in LATENT_SHAPES:
        return 2 * layers * (shape["kv_lora_rank"] + shape["qk_rope_head_dim"])
    return 4 * layers * shape["num_key_value_heads"] * shape["head_dim"]


def request_bytes(model: str, tokens: int, layers: int | None = None) -> int:
    """What vLLM keeps for a request. One of a hybrid model must be under 512 tokens."""
    if model in HYBRID_SHAPES:
        return int(1.06 * _STATE_BYTES[model])
    return (tokens + 16) * cache_bytes(model, layers)


def config(model: str, layers: int | None = None) -> Any:
    from transformers import AutoConfig

    shape = {**_KNOWN[model], "max_position_embeddings": 16384}
    if layers and len(shape.get("layer_types", ())) != layers:
        shape.pop("layer_types", None)
    return AutoConfig.for_model(**shape | ({"num_hidden_layers": layers} if layers else {}))


def for_vllm(config: Any) -> tuple[Any, dict[str, Any]]:
    """The config as a checkpoint would have it, and what `LLM` then needs to be told."""
    from transformers import AutoConfig

    if config.model_type != "qwen3_5_text":
        config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
        return config, {}
    whole = AutoConfig.for_model(  # vLLM has this model only with its vision tower.
        "qwen3_5",
        text_config=config.to_dict(),
        tie_word_embeddings=config.tie_word_embeddings,
        mtp_num_hidden_layers=1,
        architectures=["Qwen3_5ForConditionalGeneration"],
    )
    return whole, {"language_model_only": True, "gdn_prefill_backend": "triton"}
