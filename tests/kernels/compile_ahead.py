"""`python -m tests.kernels.compile_ahead ARCH [CASE ...]`: compile each variant, without a GPU.

Prints one JSON line for each launch, and fails on one that the card's shared memory cannot hold.
It is a program of its own because a process that runs Triton's interpreter cannot compile.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fusion_kernels.attention.config import AttentionConfig
from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.quantised import AttentionQuant
from fusion_kernels.attention.ragged import PagedAttention, VarlenAttention
from fusion_kernels.attention.write_kv_cache import WriteKVCache
from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.gate.copy_rows import CopyRows
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear import quant_config
from fusion_kernels.linear.config import LinearConfig, columns_config, few_tokens_config
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm, MeanSquare
from fusion_kernels.linear_attention.lightning import LightningAttention
from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_kernels.linear_attention.short_conv import ShortConv
from fusion_kernels.mla.decode import MlaDecode
from fusion_kernels.mla.head_linear import HeadLinear
from fusion_kernels.mla.masked import MlaAttention
from fusion_kernels.mla.rope import MlaWriteCache
from fusion_kernels.mla.sparse import MlaSparse
from fusion_kernels.mla.top_k import TopKPerRow
from fusion_kernels.moe.align import MoeAlign
from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.four_bit_experts import FourBitExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_kernels.norm.hc_head import HcHead
from fusion_kernels.quant.ops import ActivationQuant, NormQuant
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import FP8
from fusion_kernels.sampling.penalties import RepetitionPenalties
from fusion_kernels.sampling.sample import Sample


class AbsentDriver:
    def __init__(self, card):
        self.card = card

    def get_current_target(self):
        if self.card.capability:
            return GPUTarget("cuda", self.card.capability, 32)
        return GPUTarget("hip", self.card.arch, 64)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class CompilingPlan(Plan):
    def _first_launch(self, kernel, programs, arguments):
        compiled = kernel.warmup(grid=(programs,), **arguments)
        before, wait, _ = compiled.asm.get("ptx", "").partition("griddepcontrol.wait")
        facts = {
            "case": self.case,
            "kernel": kernel.__name__,
            "binary": len(compiled.asm.get("cubin") or compiled.asm["hsaco"]),
            "shared": compiled.metadata.shared,
            "fma": compiled.metadata.enable_fp_fusion,
            "merge": bool(arguments.get("MERGE")),
            "waits": bool(wait),
            "asserts": "__assertfail" in compiled.asm.get("ptx", ""),
            "early": len(re.findall(r"\b(?:ld\.global|st\.global|cp\.async\.c)", before)),
            "wide": bool(
                re.search(r"ld\.global\S*\.v4|cp\.async\.cg", compiled.asm.get("ptx", ""))
            ),
        }
        print(json.dumps(facts), flush=True)
        assert facts["shared"] <= self.card.shared_memory, facts


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def cases(card):
    x, vector = empty(512, 4096), empty(4096)
    yield "add_rms_norm", AddRmsNorm.bind(x, x, vector), None
    wide = empty(2, 3, 20000, dtype=torch.float16).transpose(0, 1)
    yield "wide add_rms_norm", AddRmsNorm.bind(wide, wide, bias=empty(20000)), None
    yield "clamped silu", GatedActivation.bind(x, limit=7.0, alpha=1.702, up_offset=1.0), None
    yield "gelu", GatedActivation.bind(x, x.float(), "gelu"), None
    yield "gelu_tanh", GatedActivation.bind(x, x, "gelu_tanh"), None

    q, k, v = empty(2, 256, 48, 128).split((32, 8, 8), 2)
    cos, weight, positions = empty(256, 128), empty(128), empty(3, 2, 256, dtype=torch.int64)
    norm = {"norm": "head", "q_weight": weight, "k_weight": weight}
    cache, slots = empty(2, 8, 16, 128), empty(512, dtype=torch.int64)
    norm["check_indices"] = True
    yield "static cache", RopeKVCache.bind(q, k, v, cos, cos, cache, cache, slots[0], **norm), None
    cache, scale = cache.to(FP8 if card.capability >= 89 else torch.float16), torch.ones(())
    table, paged = cos[:, :64], {"paged": True, "k_scale": scale, "v_scale": scale, **norm}
    call = RopeKVCache.bind(q, k, v, table, table, cache, cache, slots, positions[0], **paged)
    yield "paged cache", call, None
    call = QKNormRope.bind(
        q, k, table, table, positions, q_bias=weight, norm="all_heads", rotary_dim=64,
        interleaved=True, mrope_section=[16, 8, 8], mrope_interleaved=True, inverse=True,
        check_indices=True,
    )  # fmt: skip
    yield "partial mrope", call, None

    weights, biases = [empty(n, 4096) for n in (256, 64, 64)], [empty(n) for n in (256, 64, 64)]
    norm = {"norm": True, "norm_weight": vector}
    gemv = LinearConfig("gemv", 4, 1024, prefetch=1024)
    yield "gemv", FusedLinear.bind(x[:1], weights, biases, **norm), gemv
    call = FusedLinear.bind(x[:1], weights[:1], [], activation="silu", constant_weights=True)
    yield "gemv on constant weights", call, gemv
    call = FusedLinear.bind(x[:1, :768], [empty(768, 256).t()], [])
    yield "gemv by columns", call, columns_config(call.sizes, HOPPER)
    sliced = LinearConfig("gemm", 16, 64, num_stages=3, slices=4, inline_norm=True, prefetch=1024)
    yield "sliced gemm", FusedLinear.bind(x[:8], weights, biases, x[:8], **norm), sliced
    split = LinearConfig("gemm", 64, 128, num_stages=4 if card.has_large_tiles else 2, splits=2)
    yield "split gemm", FusedLinear.bind(x[:32], weights[1:], [], activation="gelu"), split
    yield from neighbour_cases(x, weights, biases, vector, gemv)
    if card.takes_ptx:
        yield from few_token_cases(card, x, weights, biases, norm)
        yield from four_bit_cases(card)

    yield from attention_cases(cache.dtype, scale)
    yield from quant_cases(FP8 if card.has_fp8 else torch.int8, scale)
    yield from latent_cases(card)
    yield from lightning_cases()
    yield from hybrid_cases()
    yield from moe_cases(card)
    logits, seen = empty(2, 4096, dtype=torch.float32), empty(2, 4096, dtype=torch.bool)
    yield "penalties", RepetitionPenalties.bind(logits, seen, seen, logits[0, :2]), None
    one, count = logits[0, 0], slots[0]
    call = Sample.bind(x[:2], None, slots[:4].view(2, 2), one, count, one, one, seen, one)
    yield "sampling", call, None
    yield "sampling", replace(call, small_top_k=True), None
    yield "checked draw", Sample.bind(logits, logits, check_rows=True), None
    yield (
        "hc_head",
        HcHead.bind(empty(2, 4, 4096), empty(4, 16384).float(), scale, logits[0, :4]),
        None,
    )


def neighbour_cases(x, weights, biases, vector, gemv):
    options = {"norm": True, "norm_centre": True, "norm_weight": vector, "norm_bias": vector}
    options |= {"x_eps": 1e-6, "x_weight": vector, "activation": "relu_squared", "gated": False}
    yield "neighbours", FusedLinear.bind(x[:1], weights, biases, x[:1], **options), gemv
    call = FusedLinear.bind(x[:8], weights[:1], [], x[:8], out_scale=0.5, **options)
    yield "neighbours", call, LinearConfig("gemm", 16, 64, num_stages=3)


def few_token_cases(card, x, weights, biases, norm):
    call = FusedLinear.bind(x[:8], weights, biases, x[:8], **norm)
    yield "few tokens", call, few_tokens_config(call.sizes, 8)
    call = FusedLinear.bind(x[:3, :1008], [empty(96, 1008)], [], norm=True)
    yield "few tokens", call, few_tokens_config(call.sizes, 3)
    early = {"activation": "silu", "constant_weights": True}
    call = FusedLinear.bind(x[:16, :1008].half(), [empty(96, 1008).half()], [], **early)
    yield "few tokens on constant weights", call, few_tokens_config(call.sizes)
    for dtype, groups in [(FP8, 32)] * card.has_fp8 + [(torch.int8, 1)]:
        stored = [empty(256, 4096, dtype=dtype)], [torch.ones(256, groups)]
        call = QuantMatmul.bind(x[:4], *stored, [], activation="silu", quantize=dtype == FP8)
        config = quant_config.few_tokens_config(call.sizes, 4)
        yield "few tokens on 8 bits", call, config


def four_bit_cases(card):
    def call(tokens, n, group, packing, dtype=torch.bfloat16, scales=None, **options):
        grid = empty(4096 // group, n, dtype=scales or dtype).t()
        stored = [empty(n, 512, dtype=torch.int32)], [grid], []
        options = {"weight_type": "uint4", "packing": packing, **options}
        return QuantMatmul.bind(empty(tokens, 4096, dtype=dtype), *stored, **options)

    early, fp4 = {"constant_weights": True}, {"weight_type": "float4_e2m1"}
    found = call(1, 4096, 128, "machete", weight_offsets=[empty(32, 4096).t()], **early)
    yield "four bits on constant weights", found, None
    if card.has_large_tiles:
        yield "four bits", call(16, 4096, 32, "rows", torch.float16, torch.uint8, **fp4), None
        stored = [empty(256, 512, dtype=torch.int8)], [empty(256, 16)], []
        yield "four bits", QuantMatmul.bind(empty(4, 512), *stored, weight_type="int8"), None
        zeros = [empty(32, 128, dtype=torch.int32).t()]
        norm = {"norm": True, "norm_weight": empty(4096)}
        gated = {"weight_zeros": zeros, "activation": "silu", **norm}
        yield "four bits in half tiles", call(1, 1024, 128, "marlin", **gated), None
        for k in (128, 256):
            stored = [empty(64, k // 8, dtype=torch.int32)], [empty(2, 64).t()], []
            found = QuantMatmul.bind(empty(2, k), *stored, weight_type="uint4", packing="marlin")
            yield "four bits in half tiles", found, None
        yield "four bits", call(33, 1024, 128, "marlin", **gated), None
        found = call(1, 16384, 16, "marlin", scales=FP8, weight_factors=[torch.ones(1)], **fp4)
        yield "four bits in half tiles", found, None
        found = call(8, 1024, 16, "humming", scales=FP8, weight_factors=[torch.ones(1)], **fp4)
        # Only Hopper has the kernel that copies whole tiles.
        yield "four bits" if card.arch == "sm_90" else "four bits in half tiles", found, None
        for tokens in (1, 16):
            found = call(tokens, 1024, 32, "tinygemm", weight_offsets=[empty(128, 1024).t()])
            yield "four bits", found, None


def moe_cases(card):
    x, ids = empty(600, 512), empty(600, 2, dtype=torch.int32)
    call = RouterLinear.bind(x[:1], x[:128], None, x[:1], True, x[0], constant_weights=True)
    yield "router", call, None
    options = {"bias": x[0, :256], "groups": 8, "top_groups": 4, "group_top": 2}
    yield "routing", MoeRoute.bind(x[:, :256], 8, "sigmoid", True, **options), None
    yield "alignment", MoeAlign.bind(ids, 16, 16), None
    layers = [empty(16, 512, 512), empty(16, 512, 256)]
    for name, tokens in (("experts singly", 1), ("experts in blocks", 64)):
        given = x[:tokens], ids[:tokens], x[:tokens, :2]
        yield name, MoeExperts.bind(*given, *layers), None
        if card.has_fp8:
            scales = torch.ones(16, 4, 4), torch.ones(16, 4, 2)
            yield name, MoeExperts.bind(*given, *(w.to(FP8) for w in layers), *scales), None
    if card.capability >= 90:
        yield from four_bit_experts_cases(x, ids)


def four_bit_experts_cases(x, ids):
    def both(shape, dtype):
        return [empty(16, *shape(n, k), dtype=dtype) for n, k in ((512, 512), (512, 256))]

    words, zeros = (
        both(f, torch.int32)
        for f in (lambda n, k: (k // 16, 2 * n), lambda n, k: (k // 128, n // 8))
    )
    stored = "marlin", words, both(lambda n, k: (k // 128, n), x.dtype), zeros, [], []
    yield "4-bit experts", FourBitExperts.bind(x[:64], ids[:64], x[:64, :2], *stored), None
    stored = "humming", words, both(lambda n, k: (k // 16, n), FP8), [], [torch.ones(16)] * 2, []
    yield "4-bit experts", FourBitExperts.bind(x[:1], ids[:1], x[:1, :2], *stored), None
    pairs, scales = (
        both(f, torch.uint8) for f in (lambda n, k: (n // 4, 2 * k), lambda n, k: (n // 32, k))
    )
    stored = "swizzled", pairs, scales, [], [], both(lambda n, k: (n,), torch.float32)
    call = FourBitExperts.bind(x[:1], ids[:1], x[:1, :2], *stored, limit=7.0, interleaved=True)
    yield "4-bit experts", call, None


def latent_cases(card):
    q, table = empty(16, 128, 576).split((512, 64), -1), empty(16, 64, dtype=torch.int32)
    cache, lengths = empty(4, 64, 576), table[0, :16]
    yield "latent decode", MlaDecode.bind(*(x[:, :16] for x in q), cache, table, lengths), None
    stored = empty(4, 64, 656, dtype=torch.uint8) if card.has_fp8 else cache
    yield "sparse", MlaSparse.bind(*q, stored, table), None
    keys, mask = cache[:1, None].split((512, 64), -1), empty(1, 1, 16, 64, dtype=torch.float32)
    call = MlaAttention.bind(q[0][None], q[1][None], *keys, mask, ranges=empty(1, 1, 16, 3).int())
    yield "masked latents", call, None
    yield "latent write", MlaWriteCache.bind(*(x[:, 0] for x in q), cache, lengths), None
    yield "head_linear", HeadLinear.bind(q[0], empty(128, 512, 128)), None
    yield "top-k", TopKPerRow.bind(empty(4, 8192, dtype=torch.float32), 2048), None


def lightning_cases():
    x, state = empty(4, 8, 128), empty(4, 8, 128, 128, dtype=torch.float32)
    slopes, starts = empty(8, dtype=torch.float32), empty(5, dtype=torch.int32)
    for name, bounds in (("lightning decode", None), ("lightning prefill", starts)):
        call = LightningAttention.bind(x, x, x, slopes, state, starts[:4], bounds, silu=True)
        yield name, call, None
    x = empty(4, 8192)
    yield "gated norm", GatedRmsNorm.bind(x, x, x[0]), None
    yield "mean square", MeanSquare.bind(x), None


def hybrid_cases():
    k, v, gates, table = empty(8, 16, 128), empty(8, 32, 128), empty(8, 32), empty(8, 4).int()
    state, rates = empty(8, 32, 128, 128, dtype=torch.float32), {"rates": gates[0]}
    delta = {"beta": gates, "sigmoid": True, "l2_eps": 1e-6, "log_rates": True, **rates}
    drafts = {"query_starts": table[:3, 0], "accepted": table[0, :2], "lengths": table[0, :2]}
    call = GatedRecurrence.bind(k, k, v, gates, state, decay_bias=gates[0], **delta)
    yield "delta rule", call, None
    by_slot = {"transposed": True, "slots": table[:2], **drafts}
    call = GatedRecurrence.bind(v, v, v, v, state, decay_bias=v[0], **delta, **by_slot)
    yield "drafts with a decay per channel", call, None
    by_slot = {"transposed": True, "slots": table[:, 0], "skip": gates[0], **rates}
    cells, state = state, empty(8, 32, 64, 128)
    call = GatedRecurrence.bind(k, k, v[..., :64], gates, state, "selective", **by_slot)
    yield "selective update", call, None
    early = {"transposed": True, "settled": True}
    yield "settled states", GatedRecurrence.bind(k, k, v, gates, cells, **delta, **early), None
    yield "copy", CopyRows.bind(v[..., 64:]), None
    x, weight = empty(8, 8192), empty(8192, 4)
    yield "gate before the norm", GatedRmsNorm.bind(x, x, x[0], group=1024, gate_first=True), None
    yield "short convolution", ShortConv.bind(x, weight, empty(8, 8192, 4), x[0], True), None
    call = ShortConv.bind(x, weight, empty(8, 6, 8192).mT, slots=table[:2, 0], **drafts)
    yield "short convolution", call, None


def quant_cases(dtype, scale):
    x, gain, q = empty(64, 4096), empty(4096), empty(1, 2, 8, 64)
    groups = {"group": 128, "power_of_two": True, "max_scale": 9.0, "scale_dtype": x.dtype}
    yield "norm_quant", NormQuant.bind(x, x, gain, dtype=dtype, scale_ub=scale), None
    yield "activation_quant", ActivationQuant.bind(x.half(), dtype=torch.int8, **groups), None
    k = q.transpose(1, 2)
    yield "attention_quant", AttentionQuant.bind(q, k, k, dtype=dtype, group=64), None
    weights, blocks = [empty(1024, 4096, dtype=dtype)], [torch.ones(8, 32)]
    channels, norm = [torch.ones(1024, 1)], {"norm": True, "norm_weight": gain, "quantize": True}
    yield "inline gemv", QuantMatmul.bind(x[:1], weights, blocks, [], group=128, **norm), None
    steps = {"x_scales": torch.ones(64, 32), "out_dtype": x.dtype, "activation": "silu"}
    yield "block gemm", QuantMatmul.bind(x.to(dtype), weights, blocks, [], **steps), None
    yield (
        "weight-only gemm",
        QuantMatmul.bind(x[:8, :512], [weights[0][:, :512]], channels, []),
        None,
    )


def attention_cases(cache_dtype, scale):
    """With the settings that need the most shared memory."""
    starts, table = empty(3, dtype=torch.int32), empty(2, 64, dtype=torch.int32)
    cache, vector = empty(4, 2, 16, 128), empty(8)
    call = PagedAttention.bind(
        empty(2, 8, 128), cache, cache, table, starts, starts[:2], settled_tables=True
    )
    yield "decode with settled tables", call, None
    ranges = AttentionConfig(16, 32, programs=64, merge_rows=4, merge_splits=4, equal_ranges=True)
    yield "decode with settled tables", call, ranges
    x, cache = empty(600, 2, 256), empty(4, 2, 16, 256, dtype=cache_dtype)
    yield "cache write", WriteKVCache.bind(x, x, cache, cache, starts, scale, scale), None
    x, cache = (each.to(torch.float16) if cache_dtype != FP8 else each for each in (x, cache))
    call = PagedAttention.bind(
        empty(2000, 8, 256, dtype=x.dtype), cache, cache, table, starts, starts[:2], window=9,
        softcap=2.0, alibi_slopes=vector, sinks=vector, return_lse=True, k_scale=scale,
    )  # fmt: skip
    yield "mixed batch", call, None
    x = empty(9000, 8, 80)
    yield "varlen", VarlenAttention.bind(x, x, x, starts, starts), None
    mask, ranges = empty(1, 1, 4096, 4096, dtype=torch.float32), empty(1, 1, 4096, 3).int()
    for dim in (128, 256, 512):
        q, k = empty(1, 4096, 8, dim), empty(1, 2, 4096, dim)
        yield "biased prefill", Attention.bind(q, k, k, mask, ranges=ranges), None
    yield "widest decode", Attention.bind(q[:, :8], k, k, mask[:, :, :8]), None
    q, k = empty(1, 1, 8, 64, dtype=torch.float32), empty(1, 2, 4096, 64, dtype=torch.float32)
    yield "decode with its own scan", Attention.bind(q, k, k, mask[:, :, :1]), None


if __name__ == "__main__":
    card = Card(sys.argv[1])
    triton.runtime.driver.set_active(AbsentDriver(card))
    triton.knobs.runtime.jit_post_compile_hook = lambda **facts: None  # As vLLM's monitor does.
    for name, call, config in cases(card):
        if sys.argv[2:] and name not in sys.argv[2:]:
            continue
        call.validate()
        plan = CompilingPlan([tensor for _, tensor in call.tensors()], card, pdl=True)
        plan.case = name
        call.launch(plan, *([config] if config else []))
