"""Where each op pays, on both sides of every measured limit, and the names of cards."""

import pytest
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fusion_kernels.cards import card as cards
from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.cards.names import card_named
from fusion_kernels.cards.problem import Baseline, Count, Finding, Measured, Problem
from fusion_passes.pipeline import Pipeline
from fusion_patterns.engine.target import Target

ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "gfx942", "cpu")
FROM_80, ONLY_90 = ARCHS[1:6], ("sm_90",)
F32, HEADS, LATENTS = {"dtype": torch.float32}, {"widths": (128, 128)}, {"widths": (512, 64)}
WEIGHT = {"widths": (4096, 4096)}


def tokens(count):
    return {"tokens": Count(count)}


def widths(*sizes):
    return {"widths": sizes}


# The op, its baseline, a problem, the cards on which that pays, and changes that each make it lose.
# fmt: off
DECISIONS = [
    ("any_rewrite", "INDUCTOR", {}, FROM_80, []),
    ("add_rms_norm", "INDUCTOR", {}, (), []),
    ("gated_activation", "INDUCTOR", {"chained": True}, FROM_80, [{"chained": False}]),
    ("gated_rms_norm", "INDUCTOR", {"chained": True}, FROM_80, [{"chained": False}]),
    ("quantize", "INDUCTOR", tokens(513), FROM_80, [tokens(512)]),
    ("quantize", "INDUCTOR", {"captured": True}, FROM_80, [{"captured": False}]),
    ("attention_quant", "INDUCTOR", {}, FROM_80, []),
    ("fused_linear", "CUBLAS", WEIGHT | tokens(64), FROM_80,
     [tokens(65), F32, {"has_kernel": False}]),
    ("few_tokens", "CUBLAS", WEIGHT | tokens(16), ONLY_90, []),
    ("linear_layer_norm", "INDUCTOR", {}, FROM_80, []),
    ("linear_input_norm", "INDUCTOR", {}, FROM_80, []),
    ("linear_activation", "INDUCTOR", {}, FROM_80, []),
    ("linear_scale", "INDUCTOR", {}, FROM_80, []),
    ("skinny_linear", "VLLM_LAYER", {}, (), []),
    ("traced_layers", "VLLM_LAYER", {}, FROM_80, []),
    ("router_linear", "CUBLAS", tokens(16), FROM_80, [tokens(17), tokens(None)]),
    ("quant_matmul", "CUBLAS", WEIGHT | tokens(64), ONLY_90, [tokens(65), F32, widths(264)]),
    ("quant_matmul", "CUBLAS", WEIGHT | tokens(32) | {"scales": "tensor"}, ONLY_90, [tokens(33)]),
    ("quant_matmul", "CUTLASS", WEIGHT | tokens(64) | {"scales": "tensor"}, ONLY_90, [tokens(65)]),
    ("four_bit_matmul", "INDUCTOR", WEIGHT | tokens(32), ONLY_90, [tokens(33), {"scales": "int8"}]),
    ("four_bit_matmul", "MARLIN", WEIGHT | tokens(64), ONLY_90, [tokens(65)]),
    ("four_bit_matmul", "MARLIN", WEIGHT | {"scales": "float4_e2m1"}, ONLY_90, [tokens(2)]),
    ("four_bit_matmul", "HUMMING", WEIGHT, (), []),
    ("four_bit_matmul", "MSLK", WEIGHT, (), []),
    ("four_bit_matmul", "TINYGEMM", widths(4096, 512) | tokens(7), ONLY_90,
     [tokens(65), {"scales": "narrow groups"}, widths(4096, 128)]),
    ("four_bit_matmul", "TINYGEMM", tokens(8) | {"scales": "narrow groups"}, ONLY_90, [tokens(1)]),
    ("scaled_mm", "CUTLASS", WEIGHT, ONLY_90, [tokens(2), widths(264)]),
    ("scaled_mm", "CUTLASS", WEIGHT | tokens(32) | {"scales": "blocks"}, ONLY_90, [tokens(33)]),
    ("attention", "INDUCTOR", widths(64, 512) | tokens(4096), ONLY_90,
     [F32, widths(48), widths(72), widths(528), widths(0), {"strided": True}]),
    ("attention", "SDPA", HEADS | tokens(64), ONLY_90, [tokens(65), {"mask": torch.float16}]),
    ("attention", "SDPA", HEADS | tokens(65) | {"mask": torch.bool}, ONLY_90, []),
    ("attention", "SDPA", HEADS | tokens(64) | {"mask": torch.float16, "repeats_kv": True}, ONLY_90,
     [tokens(65)]),
    ("paged_attention", "FLASH_ATTENTION", HEADS | tokens(64) | {"heads": 64}, ONLY_90,
     [tokens(65), {"heads": 65}, widths(256), {"fp8": True}, F32]),
    ("paged_attention", "FLASH_ATTENTION", widths(256) | tokens(16) | {"heads": 300}, ONLY_90,
     [tokens(17), tokens(17) | HEADS, {"heads": 65}, {"heads": 132}]),
    ("paged_attention", "FLASH_ATTENTION", widths(64) | tokens(32) | {"heads": 65}, ONLY_90,
     [tokens(33)]),
    ("paged_attention", "FLASH_ATTENTION", widths(256) | tokens(16), ONLY_90, [tokens(17)]),
    ("mla_attention", "INDUCTOR", LATENTS | tokens(16), ONLY_90, [tokens(17), F32, HEADS]),
    ("mla_decode", "VLLM_LAYER", LATENTS | tokens(128), ONLY_90, [{"fp8": True}, F32, HEADS]),
    ("mla_decode", "FLASH_ATTENTION", LATENTS | tokens(16) | {"heads": 48}, ONLY_90,
     [tokens(17), {"heads": 49}]),
    ("mla_decode", "FLASH_ATTENTION", LATENTS | {"heads": 2, "captured": True}, ONLY_90,
     [{"heads": 3}]),
    ("mla_sparse", "VLLM_LAYER", {}, (), []),
    ("lightning_attention", "VLLM_LAYER", widths(128), ONLY_90,
     [widths(64), {"dtype": torch.float16}]),
    ("gated_recurrence", "INDUCTOR", widths(64, 128), ONLY_90, [widths(32, 128), F32]),
    ("gated_recurrence", "VLLM_LAYER", widths(128, 128), ONLY_90, [widths(128, 256), F32]),
    ("short_conv", "INDUCTOR", {}, ONLY_90, []),
    ("moe_experts", "INDUCTOR", WEIGHT | tokens(64), ONLY_90, [tokens(65), F32, widths(64, 24)]),
    ("moe_experts", "VLLM_LAYER", tokens(64), ONLY_90, [tokens(65)]),
    ("moe_experts", "VLLM_LAYER", tokens(4) | {"fp8": True, "unsorted_tokens": 4}, ONLY_90,
     [tokens(5)]),
    ("moe_experts", "FLASHINFER", tokens(8), ONLY_90, [tokens(9)]),
    ("four_bit_experts", "VLLM_LAYER", tokens(32) | {"unsorted_tokens": 4}, ONLY_90, [tokens(33)]),
    ("four_bit_experts", "MARLIN", tokens(64) | {"unsorted_tokens": 16, "scales": "int4"}, ONLY_90,
     [tokens(65), {"scales": "mxfp4"}, {"unsorted_tokens": 2}, widths(4096, 14336)]),
    ("four_bit_experts", "HUMMING", tokens(64) | {"unsorted_tokens": 16}, ONLY_90,
     [tokens(65), {"unsorted_tokens": 4}, widths(4096, 14336)]),
    ("four_bit_experts", "HUMMING", tokens(16) | {"unsorted_tokens": 2}, ONLY_90, [tokens(17)]),
    ("moe_route", "VLLM_LAYER", tokens(64), ONLY_90, [tokens(65)]),
    ("norm_moe", "VLLM_LAYER", tokens(64), ONLY_90, [tokens(65), F32, widths(72)]),
    ("moe_align", "VLLM_LAYER", tokens(1024), ONLY_90, [tokens(1025)]),
    ("sample", "INDUCTOR", tokens(256), FROM_80, [tokens(257)]),
    ("rms_norm", "VLLM_OP", {}, ONLY_90, []),
    ("add_rms_norm", "VLLM_OP", {"captured": True}, ONLY_90, [{"captured": False}]),
    ("hc_head", "VLLM_OP", {"captured": True}, (), []),
]
# fmt: on


@pytest.mark.parametrize("op, baseline, facts, pays_on, losses", DECISIONS)
def test_decisions(op, baseline, facts, pays_on, losses):
    def winners(facts):
        problem, against = Problem(**facts), Baseline[baseline]
        return tuple(arch for arch in ARCHS if not Card(arch).loses(op, problem, against=against))

    assert winners(facts) == pays_on
    assert not [change for change in losses if winners(facts | change)]


def test_a_new_card_has_its_own_findings_and_the_common_rule_for_the_rest(monkeypatch):
    found = Finding(lambda problem: None if problem.tokens.is_at_most(4) else "slower")
    measured = Measured("Ampere", 108, {("moe_experts", Baseline.INDUCTOR): found})
    monkeypatch.setitem(cards.MEASURED, "sm_80", measured)
    card = Card("sm_80")
    assert card.most_tokens("moe_experts", against=Baseline.INDUCTOR) == 4
    assert card.most_tokens("router_linear", against=Baseline.CUBLAS) == 16
    assert "on Hopper, not on sm_80" in card.loses("attention", against=Baseline.SDPA)
    assert card.sms == 108 and not card.has_large_tiles


@pytest.mark.parametrize(
    "target, pays, guards",
    [
        (Target(HOPPER), True, 1),
        (Target(Card("sm_80")), False, 0),
        (Target(HOPPER, range(1, 65)), True, 0),
        (Target(HOPPER, range(1, 66)), False, 0),
    ],
)
def test_a_symbolic_count_is_guarded_only_where_it_decides(target, pays, guards):
    shapes = ShapeEnv()
    symbol = shapes.create_symbol(8, ConstantSource("tokens"), DimDynamic.DYNAMIC)
    reason = target.loses(
        "moe_experts", Baseline.INDUCTOR, shapes.create_symintnode(symbol, hint=8)
    )
    assert (reason is None, len(shapes.guards)) == (pays, guards)


def test_a_card_is_found_by_its_name():
    names = {
        "sm_80": ("sm_80", "SM_80", "A100", "NVIDIA A100-SXM4-80GB"),
        "sm_86": ("A10", "NVIDIA A10G", "RTX A6000"),
        "sm_89": ("RTX 4090", "rtx4090", "NVIDIA GeForce RTX 4090", "L4", "L40S"),
        "sm_90": (HOPPER, "H100", "h200", "NVIDIA H100 80GB HBM3"),
        "gfx942": ("gfx942", "AMD Instinct MI300X"),
    }
    for arch, spellings in names.items():
        assert {card_named(name) for name in spellings} == {Card(arch)}
    assert Pipeline(card="H100").uuid() == Pipeline(card=HOPPER).uuid()


@pytest.mark.parametrize("name", ["", "A1000", "sm_", "sm_9", "sm_90a", "T400"])
def test_an_unknown_card_is_an_error(name):
    with pytest.raises(ValueError, match=r"unknown card .* such as sm_90 .* H100"):
        Pipeline(card=name)


def test_a_capability_is_not_a_name():
    with pytest.raises(TypeError, match="given by its name"):
        Pipeline(card=90)
