"""The vLLM side of each pass, and each override: what it takes over, and what it sets."""

from fusion_kernels.cards.problem import DECODE_TOKENS
from fusion_kernels.norm.hc_head import HcHead
from fusion_kernels.sampling.penalties import RepetitionPenalties
from fusion_passes.vllm.takeovers import adapters as ours
from fusion_passes.vllm.takeovers import sparse
from fusion_passes.vllm.takeovers.decodes import Decodes
from fusion_passes.vllm.takeovers.delta_net import DeltaNetDecodes
from fusion_passes.vllm.takeovers.delta_net_layer import DeltaNetLayer
from fusion_passes.vllm.takeovers.experts import Experts, ExpertsClass
from fusion_passes.vllm.takeovers.latent_decodes import LatentDecodes
from fusion_passes.vllm.takeovers.lightning import Lightning
from fusion_passes.vllm.takeovers.mamba2 import Mamba2Decodes
from fusion_passes.vllm.takeovers.mixers import UnfusedMixers
from fusion_passes.vllm.takeovers.ops import Dispatch, FirstOf, Function, IrProvider, OutOfTree
from fusion_passes.vllm.takeovers.routers import Gate, Routing
from fusion_passes.vllm.takeovers.takeover import Stage, Takeover


class Row:
    def __init__(self, *takeovers: Takeover, cache_write: str = "", most_tokens: int = 0) -> None:
        self.takeovers = takeovers
        """In the order of their stages."""
        self.cache_write = cache_write
        """The op that the pass fuses, and at which vLLM must therefore not cut its graphs."""
        self.most_tokens = most_tokens
        """If the pass pays only up to so many tokens, those get a graph of their own."""
        self.needs_model = any(each.stage is not Stage.NO_MODEL for each in takeovers)


_MIXERS = DeltaNetDecodes(), Mamba2Decodes()
PASSES = {
    "rope_kv_cache": Row(cache_write="vllm::unified_kv_cache_update"),
    "fused_linear": Row(most_tokens=DECODE_TOKENS),
    "attention": Row(Decodes()),
    "quant_matmul": Row(most_tokens=DECODE_TOKENS),
    "mla": Row(
        LatentDecodes(),
        sparse.Sparse(),
        sparse.IndexerTopK(),
        cache_write="vllm::unified_mla_kv_cache_update",
    ),
    "linear_attention": Row(DeltaNetLayer(), Lightning(), *_MIXERS, UnfusedMixers(*_MIXERS)),
    "moe": Row(ExpertsClass(), Gate(), Routing(), Experts(), most_tokens=DECODE_TOKENS),
}

_LAYERS = "vllm.model_executor.layers"
_NORM = "Tensor? weight, float epsilon, SymInt? variance_size=None)"
_ROPE = "(Tensor positions, Tensor{0} query, Tensor{1} key, {2} head_size, Tensor cos_sin_cache, "
_TOP_K = "(Tensor! topk_weights, Tensor! topk_indices, Tensor! token_expert_indices, "
_TOP_K += "Tensor gating_output, bool renormalize, Tensor? bias"
_ROWS = "Tensor! indices, int numRows, int stride0, int stride1, int topK) -> ()"
_V4 = tuple(f"vllm.models.deepseek_v4.nvidia.{name}" for name in ("model", "dspark", "mtp"))
_GATE = "(Tensor! result, Tensor input"

# fmt: off
OVERRIDES = {
    "rms_norm": Row(IrProvider(
        "rms_norm", ours.rms_norm, f"(Tensor x, {_NORM} -> Tensor")),
    "add_rms_norm": Row(IrProvider(
        "fused_add_rms_norm", ours.add_rms_norm,
        f"(Tensor x, Tensor x_residual, {_NORM} -> (Tensor, Tensor)")),
    "rotary_embedding": Row(FirstOf(
        IrProvider(
            "rotary_embedding", ours.rotate,
            _ROPE.format("", "", "SymInt") + "bool is_neox) -> (Tensor, Tensor)", in_place=True),
        Dispatch(
            "_C::rotary_embedding", ours.rotary_embedding,
            _ROPE.format("!", "!?", "int")
            + "bool is_neox, int rope_dim_offset=0, bool inverse=False) -> ()"))),
    "silu_and_mul": Row(OutOfTree(
        f"{_LAYERS}.activation:SiluAndMul", ours.silu_and_mul, "self, x",
        ("_C::silu_and_mul", f"{_GATE}) -> ()"))),
    "silu_and_mul_with_clamp": Row(OutOfTree(
        f"{_LAYERS}.activation:SiluAndMulWithClamp", ours.silu_and_mul_with_clamp, "self, x",
        ("_C::silu_and_mul_with_clamp",
         f"{_GATE}, float limit, float alpha=1.0, float beta=0.0) -> ()"))),
    "paged_cache_write": Row(Dispatch(
        "_C_cache_ops::reshape_and_cache_flash", ours.write_cache,
        "(Tensor key, Tensor value, Tensor! key_cache, Tensor! value_cache, Tensor slot_mapping, "
        "str kv_cache_dtype, Tensor k_scale, Tensor v_scale) -> ()")),
    "latent_cache_write": Row(Dispatch(
        "_C_cache_ops::concat_and_cache_mla", ours.write_latents,
        "(Tensor kv_c, Tensor k_pe, Tensor! kv_cache, Tensor slot_mapping, str kv_cache_dtype, "
        "Tensor scale) -> ()", "bool skip_scale=False")),
    "attention": PASSES["attention"],
    "vision_attention": Row(OutOfTree(
        f"{_LAYERS}.attention.mm_encoder_attention:MMEncoderAttention", ours.vision_attention,
        "self, query, key, value, cu_seqlens, max_seqlen, sequence_lengths")),
    "mla_decode": PASSES["mla"],
    "group_quant": Row(Dispatch(
        "_C::per_token_group_fp8_quant", ours.group_quant,
        "(Tensor input, Tensor! output_q, Tensor! output_s, int group_size, float eps, "
        "float fp8_min, float fp8_max, bool scale_ue8m0, bool dummy_is_scale_transposed, "
        "bool dummy_is_tma_aligned) -> ()")),
    "scaled_mm": Row(Dispatch(
        "_C::cutlass_scaled_mm", ours.scaled_mm,
        "(Tensor! out, Tensor a, Tensor b, Tensor a_scales, Tensor b_scales, Tensor? bias) -> ()",
        pays=ours.scaled_mm_pays)),
    "moe": PASSES["moe"],
    "moe_topk": Row(
        Dispatch("_moe_C::topk_softmax", ours.topk_softmax, f"{_TOP_K}) -> ()",
                 "Tensor? is_padding"),
        Dispatch("_moe_C::topk_sigmoid", ours.topk_sigmoid,
                 f"{_TOP_K}, float routed_scaling_factor) -> ()", "Tensor? is_padding")),
    "moe_grouped_topk": Row(Dispatch(
        "_moe_C::grouped_topk", ours.grouped_topk,
        "(Tensor scores, int n_group, int topk_group, int topk, bool renormalize, "
        "float routed_scaling_factor, Tensor bias, int scoring_func) -> (Tensor, Tensor)",
        "Tensor? is_padding=None")),
    "moe_align": Row(Dispatch(
        "_moe_C::moe_align_block_size", ours.moe_align,
        "(Tensor topk_ids, int num_experts, int block_size, Tensor! sorted_token_ids, "
        "Tensor! experts_ids, Tensor! num_tokens_post_pad, Tensor? maybe_expert_map) -> ()",
        "Tensor(a!)? scatter_idx=None", pays=ours.moe_align_pays)),
    "moe_sum": Row(Dispatch(
        "_moe_C::moe_sum", ours.moe_sum,
        "(Tensor input, Tensor! output, Tensor? topk_ids=None, Tensor? expert_map=None) -> ()")),
    "top_k_per_row": Row(
        Dispatch("_C::top_k_per_row_prefill", sparse.top_k_of_prefills,
                 f"(Tensor logits, Tensor rowStarts, Tensor rowEnds, {_ROWS}"),
        Dispatch("_C::top_k_per_row_decode", sparse.top_k_of_decodes,
                 f"(Tensor logits, int next_n, Tensor seq_lens, {_ROWS}")),
    "repetition_penalties": Row(Dispatch(
        "_C::apply_repetition_penalties_", RepetitionPenalties.run,
        "(Tensor! logits, Tensor prompt_mask, Tensor output_mask, Tensor repetition_penalties) "
        "-> ()")),
    "hc_head": Row(
        OutOfTree(f"{_LAYERS}.mhc:HCHeadOp", ours.hc_head_layer,
                  "self, hidden_states, hc_fn, hc_scale, hc_base, rms_norm_eps, hc_eps"),
        Function("vllm.model_executor.kernels.mhc.tilelang:hc_head_fused_kernel_tilelang",
                 HcHead.run, "hs_flat, fn, hc_scale, hc_base, rms_eps, hc_eps", _V4)),
}
# fmt: on
