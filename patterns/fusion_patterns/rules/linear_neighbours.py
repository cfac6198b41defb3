"""More of what stands before and after a linear op  ->  the same op, with more arguments

Each rule extends a site of `fused_linear` or `quant_matmul`, which stays as it is where the
extension does not pay.
"""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.linear.base import LinearOp
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_patterns.engine.rewriter import Refusal
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers, same_rows
from fusion_patterns.graph.nodes import (
    dtype,
    is_call,
    leads_only_to,
    named_arguments,
    operand,
    outputs_of,
    shape,
)
from fusion_patterns.idioms.combinators import rows, where
from fusion_patterns.idioms.fused_layers import fused_layer, fused_layer_on_sum, scaled
from fusion_patterns.idioms.gate import activated
from fusion_patterns.idioms.layer_norm import any_norm
from fusion_patterns.rule import Match, Rule
from fusion_patterns.rules.fused_linear import FusedLinearPattern
from fusion_patterns.terms import named, rms_norm


class _Neighbour(Rule):
    name = "fused_linear"
    gives_way = extends = True
    op: ClassVar[type[LinearOp]] = FusedLinear
    finding: ClassVar[str]

    def takes(self, **absent: Any) -> Callable[[Node], bool]:
        """A test for the result of this pass's op, with these arguments left as given here."""

        def test(item: Node) -> bool:
            is_ours = is_call(item, operator.getitem) and is_call(operand(item), self.op.overload)
            return is_ours and absent.items() <= named_arguments(operand(item)).items()

        return test

    def extended(self, match: Match, result: Node | None, **options: Any) -> dict[Node, Node]:
        """The op with more `options`. It now gives `result`, if that is another node."""
        rewriter, op = match.rewriter, match.op
        fused = rewriter.emit_op(self.op, **named_arguments(op) | options)
        old = outputs_of(op) | ({0: result} if result else {})
        if options.get("x_residual") and match.add:
            old[1] = match.add
        return {x: reshaped(rewriter, rewriter.item(fused, i), shape(x)) for i, x in old.items()}

    def unprofitable(self, node: Node, target: Target) -> str | None:
        if reason := target.loses_at(node, self.finding, Baseline.INDUCTOR):
            return reason
        # A norm changes the launch settings, and with them whether the op beats cuBLAS.
        return FusedLinearPattern().unprofitable(node, target) if self.op is FusedLinear else None


class NormBeforeLinearPattern(_Neighbour):
    """LayerNorm; RMSNorm with a bias; either of them where several ops share it."""

    finding = "linear_layer_norm"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), 16, 16, (8, 16))]

    def pattern(self, x: Any, gain: Any, shift: Any, weight: Any) -> Any:
        normed = rows(where(any_norm(x, gain, shift), _feeds_only_products))
        return where(fused_layer(normed, weight), self.takes(norm=False, x_eps=None))

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, given = match.rewriter, named_arguments(match.op)
        is_constant = given["constant_weights"] and (
            match.gain is None or rewriter.is_constant(match.gain)
        )
        return self.extended(
            match, None, x=reshaped(rewriter, match.x, shape(given["x"])), norm=True,
            norm_weight=match.gain, norm_bias=match.shift, norm_centre=match.centre, eps=match.eps,
            weight_offset=match.weight_offset, constant_weights=is_constant,
        )  # fmt: skip


def _feeds_only_products(normed: Node) -> bool:
    def reads_only_as_x(op: Node) -> bool:
        tensors = named_arguments(op) if op.target is FusedLinear.overload else {}
        return [name for name, x in tensors.items() if same_rows(x) is normed] == ["x"]

    return all(map(reads_only_as_x, consumers(normed)))


class NormBeforeAddPattern(_Neighbour):
    """A block's result is normalised and added to the residual, in the next block's first op."""

    finding = "linear_input_norm"

    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(size) for size in ((3, 16), 16, (3, 16), (8, 16))]

    def pattern(self, x: Any, gain: Any, residual: Any, weight: Any) -> Any:
        normed = named(where(rms_norm(x, gain, ..., bias=None), _has_one_reader), "normed")
        return where(fused_layer_on_sum(rows(normed), residual, weight), self.takes(x_eps=None))

    def check(self, match: Match) -> None:
        added = named_arguments(match.op)["residual"]
        if added and match.add and same_rows(added) is match.add:
            raise Refusal("the sum of a norm and the residual is also added to the layer's result")
        total = match.add or outputs_of(match.op).get(1)
        if total and dtype(total) != torch.promote_types(dtype(match.x), dtype(match.residual)):
            raise Refusal("the norm before the residual add changes the dtype of their sum")

    def rewrite(self, match: Match) -> dict[Node, Node]:
        sizes, norm = shape(operand(match.op)), match.normed.kwargs
        x, residual = (reshaped(match.rewriter, each, sizes) for each in (match.x, match.residual))
        return self.extended(
            match, None, x=x, x_residual=residual, x_eps=norm["eps"], x_weight=match.gain,
            x_weight_offset=norm["weight_offset"],
        )  # fmt: skip


def _has_one_reader(node: Node) -> bool:
    return len(list(consumers(node))) == 1


class _AfterLinear(_Neighbour):
    def get_inputs(self) -> list[Tensor]:
        return [torch.randn(3, 16), torch.randn(8, 16)]

    def with_result(self, match: Match, **options: Any) -> dict[Node, Node] | None:
        out = outputs_of(match.op)[0]
        if dtype(match.result) != dtype(out) or not leads_only_to(out, match.result):
            return None
        return self.extended(match, match.result, **options)


class ActivationAfterLinearPattern(_AfterLinear):
    finding = "linear_activation"

    def pattern(self, x: Any, weight: Any, scales: Any = None) -> Any:
        bare = self.takes(activation=None, out_scale=1.0, residual=None)
        return activated(rows(where(fused_layer(x, weight, scales), bare)))

    def rewrite(self, match: Match) -> dict[Node, Node] | None:
        return self.with_result(match, activation=match.activation, alpha=match.alpha, gated=False)


class ScaleAfterLinearPattern(_AfterLinear):
    finding = "linear_scale"

    def pattern(self, x: Any, weight: Any, scales: Any = None) -> Any:
        bare = self.takes(out_scale=1.0, residual=None)
        return scaled(rows(where(fused_layer(x, weight, scales), bare)))

    def rewrite(self, match: Match) -> dict[Node, Node] | None:
        return self.with_result(match, out_scale=match.factor)


class _Quantised(_AfterLinear):
    name, op, reads_quantised = "quant_matmul", QuantMatmul, True

    def get_inputs(self) -> list[Tensor]:
        weight = torch.randint(-127, 128, (8, 16), dtype=torch.int8)
        return [torch.randn(3, 16), weight, torch.rand(8, 1) / 100]


class ActivationAfterQuantisedPattern(_Quantised, ActivationAfterLinearPattern):
    pass


class ScaleAfterQuantisedPattern(_Quantised, ScaleAfterLinearPattern):
    pass
