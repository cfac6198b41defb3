"""(add, norm,) quantise, scaled products, then a gate or a residual add  ->  fusion.quant_matmul"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from fusion_kernels.cards.problem import ALIGNMENT, Baseline
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.quant.ops import NormQuant, Quantize
from fusion_kernels.runtime.op import FP8
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import same_rows
from fusion_patterns.graph.nodes import dtype, is_call, operand, outputs_of, same_size, shape, value
from fusion_patterns.idioms.combinators import either, rows
from fusion_patterns.idioms.linear_groups import LinearGroup
from fusion_patterns.idioms.linear_layers import Linear
from fusion_patterns.idioms.norms import Norm, add_norm
from fusion_patterns.idioms.quant.layers import (
    four_bit_options,
    own_quantiser,
    quantiser_call,
    read_scaled_linear,
    scaled_linear,
    steps_of,
)
from fusion_patterns.idioms.quant.quantisers import lacks_fp8
from fusion_patterns.rule import Match, Rule
from fusion_patterns.terms import named


class QuantMatmulPattern(Rule):
    name = "quant_matmul"
    reads_quantised = True

    def get_inputs(self) -> list[Tensor]:
        weight = torch.randint(-127, 128, (8, 16), dtype=torch.int8)
        return [torch.randn(3, 16), torch.randn(3, 16), torch.randn(16), weight, torch.rand(8, 1)]

    def pattern(self, x: Any, residual: Any, gain: Any, weight: Any, scales: Any) -> Any:
        normed = rows(named(add_norm(x, residual, gain, bias=None), "normed"))
        steps = rows(named(steps_of(x), "steps"))
        return scaled_linear(either(normed, steps, x), weight, scales, ...)

    def check(self, match: Match) -> None:
        match.group = LinearGroup(match.results[0], read_scaled_linear)

    def rewrite(self, match: Match) -> dict[Node, Node]:
        rewriter, layers = match.rewriter, match.group.layers
        absorbed = match.steps and _quantising_prologue(rewriter, layers)
        plain = match.group.own_norm(match.normed), {"x_scales": layers[0].x_scales}
        norm, options = absorbed or plain
        return match.group.fuse(
            rewriter, QuantMatmul, norm, weight_scales=[each.weight_scales for each in layers],
            out_dtype=dtype(layers[0].out), **options, **four_bit_options(layers),
        )  # fmt: skip

    def unsupported(self, node: Node, target: Target) -> str | None:
        return lacks_fp8(dtype(operand(node, 1)[0]), target)

    def unprofitable(self, node: Node, target: Target) -> str | None:
        args, kwargs = map_arg((node.args, node.kwargs), value)
        call = QuantMatmul.bind(*args, **kwargs)
        if call.weight_type is not None:  # Its idiom has asked.
            return None
        return target.loses(
            "quant_matmul",
            Baseline.CUBLAS if target.token_range is None else Baseline.CUTLASS,  # As vLLM has.
            call.x.shape[0],
            dtype=call.dtype if call.weight_only else call.weights[0].dtype,
            widths=(int(call.x.shape[1]),),
            scales="tensor" if _is_what_cublas_does(node, call) else "rows",
        )


def _is_what_cublas_does(node: Node, call: QuantMatmul) -> bool:
    """An FP8 product with one scale for each side, and no norm or gate on either side of it."""
    has_gate = call.gate is not None or is_call(same_rows(operand(node)), GatedActivation.overload)
    x_scales = call.x_scales if call.static_scale is None else call.static_scale
    is_per_tensor = x_scales is not None and same_size(x_scales.numel(), 1)
    is_per_tensor = is_per_tensor and call.weight_format.block == (0, 0)
    return is_per_tensor and call.weights[0].dtype == FP8 and not (call.norm or has_gate)


def _quantising_prologue(
    rewriter: Rewriter, layers: list[Linear]
) -> tuple[Norm | None, dict[str, Any]] | None:
    """The norm and the arguments with which the op does the work of the layers' own quantiser."""
    x = layers[0].x
    if (quantiser := own_quantiser(layers[:1] if layers[0].unquantised else layers)) is None:
        return None
    call = quantiser_call(quantiser)
    options = {"quantize": True, **call.scheme()}
    if isinstance(call, NormQuant):
        options["norm_dtype"] = call.norm_dtype or call.total_dtype
        norm = Norm.of(vars(call), outputs_of(quantiser).get(2))
        return (norm, options) if norm.bias is None else None
    if isinstance(call, Quantize):
        return None, {**options, "x": reshaped(rewriter, operand(quantiser), shape(x))}
    # The gate is split off, for the layers before it to absorb. An unaligned product does not
    # pay, and undoing it would also undo the site of those layers.
    if shape(x)[1] % ALIGNMENT:
        return None
    gated = rewriter.emit_op(GatedActivation, **vars(call.unquantised))
    return None, {**options, "x": reshaped(rewriter, gated, shape(x))}
