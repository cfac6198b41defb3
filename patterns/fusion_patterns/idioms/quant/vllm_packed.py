"""vLLM's products on 4-bit weights in Machete's or Marlin's packing  ->  ir.scaled_linear"""

from typing import Any

from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.quant.four_bit import FP4
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.nodes import dtype, shape, value
from fusion_patterns.idioms.quant.operands import transposed
from fusion_patterns.idioms.quant.packed import GRIDS, QUANTISED_TOO, HostCall, PackedMatmul

# What each of vLLM's arguments is to `quant_matmul`, or else to the check.
_MACHETE = {
    "A": "x", "B": "weights", "b_type": "type", "group_scales": "weight_scales",
    "group_zeros": "weight_offsets", "group_size": "setting", "out_type": "setting",
    "schedule": "setting",
}  # fmt: skip
_MARLIN = {
    "a": "x", "b_q_weight": "weights", "b_type_id": "type", "b_q_type_id": "type",
    "b_scales": "weight_scales", "global_scale": "weight_factors", "b_bias": "biases",
    "b_bias_or_none": "biases", "b_zeros": "weight_zeros", "b_zeros_or_none": "weight_zeros",
    "perm_or_none": "x_order", "g_idx_or_none": "groups", "workspace": "workspace",
    "size_m": "tokens", "size_n": "setting", "size_k": "setting", "is_k_full": "setting",
    "use_atomic_add": "setting", "use_fp32_reduce": "setting",
}  # fmt: skip
_LEFT = {
    "a_scales": QUANTISED_TOO,
    "token_scales": QUANTISED_TOO,
    "is_zp_float": "Marlin's zero points are floats",
}


class VllmPackedMatmul(PackedMatmul):
    ops = ("_C::machete_mm", "_C::marlin_gemm", "vllm::marlin_gemm")
    baseline = Baseline.MARLIN

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        packing, roles = ("machete", _MACHETE) if "machete" in op else ("marlin", _MARLIN)
        out = results[0]
        call = HostCall(out.target, given, roles, _LEFT)
        found = call.found
        stored = {"packing": packing, **_number_format(found["type"], packing)}
        if "weight_scales" not in found:
            raise Refusal("the 4-bit weights have no scales")
        if "groups" in found and not given.get("is_k_full"):
            raise Refusal("the reordered groups are cut across ranks, and so differ in size")
        views = {role: transposed(rewriter, found[role]) for role in GRIDS if role in found}
        if not value(found["weights"]).is_contiguous():  # Only the order in memory counts.
            views["weights"] = transposed(rewriter, found["weights"])
        return {out: call.emit(rewriter, views, shape(out)[1], dtype(out), stored)}


def _number_format(code: int, packing: str) -> dict[str, Any]:
    """vLLM's code for a type has its bits of exponent and mantissa, its sign, and its bias."""
    bits, bias = (code & 255, code >> 8 & 255, code >> 16 & 1), code >> 17 & 0xFFFFFFFF
    if bits == (0, 4, 0):
        return {"weight_type": "uint4", "weight_zero": float(bias)}
    if bits == (2, 1, 1) and not bias:
        return {"weight_type": FP4}
    raise Refusal(f"the weights are packed for {packing.title()}, and are not INT4 or FP4")
