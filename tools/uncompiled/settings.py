"""What an architecture needs beyond its default config, and would find in a checkpoint's.

The values are chosen so that the model builds, with each kind of layer among its first four. They
are not those of any checkpoint.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Settings:
    config: dict[str, Any] = field(default_factory=dict)
    model_type: str = ""
    """Of the config that gives the defaults, if the architecture's name does not tell."""
    engine: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)
    """Other JSON files of the checkpoint."""


def _text(config: dict[str, Any], model_type: str = "", **outer: Any) -> Settings:
    return Settings({"text_config": config, **outer}, model_type)


_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_ALICE: dict[str, Any] = {"linear_num_value_heads": 16, "block_attn_res_block_size": 4}
_ALICE |= {"kda_allow_negative_eigenvalues": False, "router_score_function": "sigmoid"}
_ALICE |= {"router_bias_correction": True}
_DEEPSEEK_V41 = {
    "hidden_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 64, "head_dim": 512,
    "num_key_value_heads": 1, "q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8,
    "qk_rope_head_dim": 64, "sliding_window": 128, "index_head_dim": 128, "index_n_heads": 64,
    "index_topk": 512, "hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hidden_act": "silu",
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 6, "swiglu_limit": 10.0,
    "moe_intermediate_size": 2048, "norm_topk_prob": True, "rms_norm_eps": 1e-6,
    "vocab_size": 129280, "max_position_embeddings": 4096, "compress_ratios": [0, 0, 2, 2],
    "kv_source_layer_ids": [2], "index_source_layer_ids": [2], "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5, "rope_parameters": _ROPE,
}  # fmt: skip
_DOTS = {"allow_global_per_layer_attribute_access": True}
_ERGO = {"num_experts": 64, "moe_intermediate_size": 1024, "shared_intermediate_size": 1024}
_ERGO |= {"first_dense_intermediate_size": 8192, "moe_routed_scaling_factor": 1}
_GLM: dict[str, Any] = {
    "mhc": True,
    "mla_use_nope": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_GLM |= {"indexer_rope_interleave": True, "num_nextn_predict_layers": 0}
_INKLING: dict[str, Any] = {
    "use_embed_norm": True,
    "o_bias": False,
    "q_bias": False,
    "use_gate_bias": True,
}
_INKLING |= {"gate_activation": "sigmoid", "norm_after_topk": True, "use_global_scale": True}
_INKLING |= {"local_layer_ids": [0, 1, 2], "final_logit_softcapping": None}
_LOOP = {"core_start": 1, "core_end": 3, "num_passes": 2, "gate_rank": 64, "is_varloop": False}
_KIMI = {
    "num_hidden_layers": 4, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "mla_use_nope": True, "num_experts": 256, "num_experts_per_token": 8,
    "num_shared_experts": 1, "moe_intermediate_size": 1024, "first_k_dense_replace": 1,
    "linear_attn_config": {
        "kda_layers": [1, 2, 3], "full_attn_layers": [4], "head_dim": 128, "num_heads": 32,
        "short_conv_kernel_size": 4,
    },
}  # fmt: skip
_KIMI_K3 = _KIMI | {"q_lora_rank": 1536, "attn_res_block_size": 2, "mla_use_output_gate": True}
_MUSE_TEXT = {
    "hidden_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 32, "head_dim": 128,
    "num_key_value_heads": 8, "hidden_act": "silu", "attention_bias": False, "vocab_size": 202048,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "num_shared_experts": 0,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 2048,
    "mlp_layer_types": ["dense"] + ["sparse"] * 3, "layer_rope_theta": [5e5, 5e5, 5e5, 0],
    "intermediate_size": 8192, "moe_hidden_size": 2048, "moe_intermediate_size": 2048,
    "num_local_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.0,
    "rms_norm_eps": 1e-5, "post_norm_eps": 1e-5, "qk_scale_factor": 1.0, "output_multiplier": 1.0,
    "residual_gate_temperature": 1.0, "final_logit_softcapping": 20.0,
    "max_position_embeddings": 4096,
}  # fmt: skip
_MUSE_VISION = {
    "hidden_act": "gelu", "rope_parameters": {"rope_type": "axial", "rope_theta": 1e4},
    "num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size": 1024,
    "num_attention_heads": 16, "intermediate_size": 4096, "patch_size": 14, "patch_temporal": 2,
    "merge_size": 2, "pos_emb_height": 32, "pos_emb_width": 32, "layer_norm_eps": 1e-5,
}  # fmt: skip
_MUSE_AUDIO = {"hidden_act": "gelu", "num_hidden_layers": 1, "patch_sizes": [2], "depths": [1]}
_MUSE_AUDIO |= {"hidden_sizes": [512]}
_MUSE = _text(
    _MUSE_TEXT, vision_config=_MUSE_VISION, audio_config=_MUSE_AUDIO, projector_hidden_size=4096,
    out_hidden_size=4096,
)  # fmt: skip
_QWEN4 = {"output_gate_type": "sigmoid", "indexer_n_heads": 4, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_QWEN4 |= {"partial_rotary_factor": 0.25}
_STEP5 = {
    "sparse_config": {"enabled": True}, "num_hidden_layers": 4, "num_attention_heads": 64,
    "num_attention_groups": 4, "head_dim": 192, "sliding_window": 512, "use_moe": True,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "use_moe_router_bias": True,
    "need_fp32_gate": True, "moe_layers_enum": "1,2,3", "use_head_wise_attn_gate": True,
}  # fmt: skip

SETTINGS = {
    "AliceAIForCausalLM": Settings(_ALICE, "qwen3_next"),
    "DeepseekV41ForCausalLM": _text(_DEEPSEEK_V41),
    "DeepseekV4ForConditionalGeneration": Settings({"vision_n_layers": 0}),
    "Dots3NoteForCausalLM": Settings(_DOTS, files={"added_tokens.json": {"<|imgpad|>": 1}}),
    "ErgoForCausalLM": Settings(_ERGO, engine={"moe_backend": "triton"}),
    "Glm5NextForCausalLM": Settings(_GLM, "glm5_next_text"),
    "Glm5NextForConditionalGeneration": _text(_GLM),
    "Inkling2LoopForConditionalGeneration": _text({"loop_config": _LOOP}),
    "InklingForCausalLM": Settings(_INKLING),
    "InklingForConditionalGeneration": _text(_INKLING),
    "KimiK31ForConditionalGeneration": _text(_KIMI_K3),
    "KimiK3ForConditionalGeneration": _text(_KIMI_K3),
    "KimiLinearForCausalLM": Settings(_KIMI),
    "MiniMaxM3SparseForCausalLM": Settings(model_type="minimax_m3_vl_text"),
    "MistralLarge4ForCausalLM": Settings({"rope_parameters": _ROPE}, "mistral_large4_text"),
    "MuseSparkForCausalLM": _MUSE,
    "MuseSparkForConditionalGeneration": _MUSE,
    "Qwen4ExpForCausalLM": Settings(_QWEN4),
    "Qwen4ExpForConditionalGeneration": _text(_QWEN4),
    "Qwen4MoeForConditionalGeneration": _text(_QWEN4, "qwen4_exp"),
    "Step5ForCausalLM": Settings(_STEP5),
    "Step5ForConditionalGeneration": _text(
        _STEP5 | {"architectures": ["Step5ForCausalLM"]}, "step5_vl"
    ),
}
