"""A gate or attention, then quantise  ->  fusion.activation_quant, fusion.attention_quant"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.quantised import AttentionQuant
from fusion_kernels.cards.problem import Baseline
from fusion_kernels.quant.ops import ActivationQuant, Quantize
from fusion_patterns.engine.matching import REWRITER, Bindings, Term, combinator, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.graph.layout import storage_owner, unreshaped
from fusion_patterns.graph.nodes import named_arguments, operand, same_size, shape, value
from fusion_patterns.idioms.attention.mask_ranges import WAS
from fusion_patterns.idioms.combinators import in_order, where
from fusion_patterns.idioms.gate import fused_gate
from fusion_patterns.idioms.quant.quantise import quantised
from fusion_patterns.idioms.quant.quantisers import (
    equal_quantisers,
    fuse_quantisers,
    lacks_fp8,
    require_own_rows,
)
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named


class _QuantiserRule(Rule):
    name = "activation_quant"
    reads_quantised = True
    timed_as = "quantize"
    """The name under which the cards say whether it pays."""

    def unsupported(self, op: Node, target: Target) -> str | None:
        return lacks_fp8(value(op)[0].dtype, target)

    def unprofitable(self, op: Node, target: Target) -> str | None:
        steps = value(op)[0]
        return target.loses(self.timed_as, Baseline.INDUCTOR, steps.numel() // steps.shape[-1])


class ActivationQuantFusionPattern(_QuantiserRule):
    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16), torch.randn(3, 16)]

    def pattern(self, gate: Any, up: Any) -> Any:
        return quantised(in_order(named(fused_gate(gate, up), "gated")), ...)

    def check(self, match: Match) -> None:
        require_own_rows(match.results[0], match.gated, "the gate's result")
        match.quantisers = equal_quantisers(match.results[0], match.gated, "the gate's result")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        arguments = named_arguments(match.gated)
        arguments["gate_dtype"] = arguments.pop("out_dtype")
        return fuse_quantisers(match.rewriter, ActivationQuant, match.quantisers, **arguments)[1]


def _read_attention(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    return [] if rewriter.is_provisional(node) else [named_arguments(node)]


@op_term([Attention.overload], _read_attention)
def _fused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A `fusion.attention` that pays by itself, with any mask and options."""
    return Attention.overload(q, k, v).flatten(2)


def _suits_attention(quantiser: Node) -> bool:
    """A scale for each token is no near miss: no program of the kernel sees all of the heads."""
    given, x = named_arguments(quantiser), operand(quantiser)
    is_local = given["static_scale"] is not None or given["group"]
    return is_local and same_size(shape(x)[-1], math.prod(shape(unreshaped(x))[2:]))


class AttentionQuantPattern(_QuantiserRule):
    timed_as = "attention_quant"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(1, 1, 2, 16), *torch.randn(2, 1, 2, 9, 16), torch.tensor([0.01])]

    def pattern(self, q: Any, k: Any, v: Any, scale: Any) -> Any:
        attended = in_order(named(_fused_attention(q, k, v), "attended"))
        return where(quantised(attended, scale), _suits_attention)

    def check(self, match: Match) -> None:
        match.quantisers = equal_quantisers(match.results[0], match.attended, "attention's result")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        fused, replaced = fuse_quantisers(
            match.rewriter, AttentionQuant, match.quantisers, **named_arguments(match.attended)
        )
        if WAS in match.attended.meta:
            fused.meta[WAS] = match.attended.meta[WAS]
        return replaced


@combinator
def _stored(term: Term, found: Node, bound: Bindings) -> Iterator[Bindings]:
    """`_stored(x)`: x is an input or an opaque op's result, so Inductor cannot fuse its reader."""
    source = storage_owner(found)
    is_aten = getattr(source.target, "namespace", None) in ("aten", "prims")
    if not (is_aten or bound[REWRITER].is_provisional(source)):
        yield from term.matches(found, bound)


class LoneQuantisePattern(_QuantiserRule):
    """For vLLM, whose attention is opaque: a dynamic quantiser with nothing to be fused into."""

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16)]

    def pattern(self, x: Any) -> Any:
        return quantised(_stored(x), static_scale=None)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        return fuse_quantisers(match.rewriter, Quantize, match.results, x=match.x)[1]
