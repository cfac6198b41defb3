"""The products that torchao's `Int4WeightOnlyConfig` calls  ->  ir.scaled_linear"""

from typing import Any

from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.nodes import aten, dtype, operand, shape
from fusion_patterns.idioms.quant.operands import transposed
from fusion_patterns.idioms.quant.packed import GRIDS, HostCall, PackedMatmul


def _by_position(out: Node, given: dict[str, Any], *roles: str) -> HostCall:
    op: Any = out.target
    names = (each.name for each in op._schema.arguments)
    return HostCall(op, given, dict(zip(names, roles, strict=False)), {})


class TinygemmMatmul(PackedMatmul):
    """PyTorch's own op, for `tile_packed_to_4d`. Each scale has its offset beside it."""

    ops = ("aten::_weight_int4pack_mm",)
    baseline = Baseline.TINYGEMM

    def scales_of(self, op: Node) -> str:
        is_narrow = shape(operand(op))[1] < 128 * shape(operand(op, 2))[1]
        return "narrow groups" if is_narrow else super().scales_of(op)

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        out = results[0]
        call = _by_position(out, given, "x", "weights", "setting", "weight_scales")
        if tuple(shape(call.found["weights"])[2:]) != (32, 4):
            raise Refusal("the 4-bit weights are not packed with inner_k_tiles=8")
        pairs = call.found["weight_scales"]
        views = {
            role: transposed(rewriter, rewriter.emit(aten.select.int, pairs, 2, index))
            for index, role in enumerate(("weight_scales", "weight_offsets"))
        }
        stored = {"packing": "tinygemm", "weight_type": "uint4", "weight_zero": 8.0}
        return {out: call.emit(rewriter, views, shape(out)[1], dtype(out), stored)}


class MslkMatmul(PackedMatmul):
    """For `plain`. MSLK was once a part of FBGEMM."""

    ops = ("mslk::bf16i4bf16_rowwise", "fbgemm::bf16i4bf16_rowwise")
    baseline = Baseline.MSLK

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        out = results[0]
        call = _by_position(out, given, "x", "weights", "weight_scales", "weight_offsets")
        views = {role: transposed(rewriter, x) for role, x in call.found.items() if role in GRIDS}
        stored = {"packing": "rows", "weight_type": "int4"}
        return {out: call.emit(rewriter, views, shape(out)[-1], dtype(out), stored)}
