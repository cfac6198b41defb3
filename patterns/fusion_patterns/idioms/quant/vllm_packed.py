"""vLLM's products on 4-bit weights in Machete's or Marlin's packing  ->  ir.scaled_linear

A packing is vLLM's private matter and may change with any release. So a layer is taken only if
`packing_check.py` finds that both ops agree on one of its kind.
"""

from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.quant.four_bit import FP4
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import aten, dtype, is_tensor, shape, static, value, width
from fusion_patterns.idioms.quant.four_bit import FourBitIdiom
from fusion_patterns.idioms.quant.operands import transposed
from fusion_patterns.idioms.quant.packing_check import Kind, Layout, disagreement
from fusion_patterns.idioms.vllm_ops import HostOp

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
    "a_scales": "the activations are quantised too",
    "token_scales": "the activations are quantised too",
    "is_zp_float": "Marlin's zero points are floats",
}
_KIND = "fusion_packed_kind"


class VllmPackedMatmul(HostOp, FourBitIdiom):
    ops = ("_C::machete_mm", "_C::marlin_gemm", "vllm::marlin_gemm")
    baseline = Baseline.MARLIN
    reads_complex = True  # Inductor's matcher skips a node with MXFP4's scales too.

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        packing, roles = ("machete", _MACHETE) if "machete" in op else ("marlin", _MARLIN)
        present = {name: each for name, each in given.items() if _is_given(each)}
        for name in sorted(present.keys() - roles.keys()):
            raise Refusal(
                _LEFT.get(name, f"{op} is given {name}, which quant_matmul does not take")
            )
        found = {roles[name]: each for name, each in present.items()}
        x, weight, out = found["x"], found["weights"], results[0]
        stored = {"packing": packing, **_number_format(found["type"], packing)}
        if "weight_scales" not in found:
            raise Refusal("the 4-bit weights have no scales")
        if "groups" in found and not given.get("is_k_full"):
            raise Refusal("the reordered groups are cut across ranks, and so differ in size")
        tensors = [each for each in given.values() if is_tensor(each) and each is not x]
        if not width(x) or not width(out) or any(None in map(static, shape(t)) for t in tensors):
            raise Refusal("the weight's size is symbolic")
        sizes = shape(out)[1], shape(x)[1] // 8
        if not value(weight).is_contiguous():  # Only the order in memory counts.
            weight = transposed(rewriter, weight)
        fits = dtype(weight) == torch.int32 and value(weight).numel() == sizes[0] * sizes[1]
        if not (fits and value(weight).is_contiguous()):
            raise Refusal(f"the weight is not in the {packing} packing that we know")
        if dtype(scales := found["weight_scales"]) == torch.float8_e8m0fnu:
            found["weight_scales"] = rewriter.emit(aten.view.dtype, scales, torch.uint8)
        grids = ("weight_scales", "weight_zeros", "weight_offsets")
        beside = {role: transposed(rewriter, found[role]) for role in grids if role in found}
        beside |= {role: found[role] for role in ("weight_factors", "x_order") if role in found}
        product = rewriter.emit(
            ir.scaled_linear, x, reshaped(rewriter, weight, sizes), beside.pop("weight_scales"),
            found.get("biases"), None, dtype=dtype(out), **stored, **beside,
        )  # fmt: skip
        described = {name: (roles.get(name), _described(each)) for name, each in given.items()}
        product.meta[_KIND] = Kind(
            out.target, tuple((name, *each) for name, each in described.items()),
            tuple(stored.items()), value(x).device,
        )  # fmt: skip
        return {out: product}

    def last_check(self, op: Node, target: Target) -> str | None:
        return super().last_check(op, target) or disagreement(op.meta.pop(_KIND))


def _is_given(argument: Any) -> bool:
    """Marlin takes an empty tensor for an absent one."""
    if is_tensor(argument):
        return static(value(argument).numel()) != 0
    return argument is not None and argument is not False


def _number_format(code: int, packing: str) -> dict[str, Any]:
    """vLLM's code for a type has its bits of exponent and mantissa, its sign, and its bias."""
    bits, bias = (code & 255, code >> 8 & 255, code >> 16 & 1), code >> 17 & 0xFFFFFFFF
    if bits == (0, 4, 0):
        return {"weight_type": "uint4", "weight_zero": float(bias)}
    if bits == (2, 1, 1) and not bias:
        return {"weight_type": FP4}
    raise Refusal(f"the weights are packed for {packing.title()}, and are not INT4 or FP4")


def _described(argument: Any) -> Any:
    """With 0 for what depends on the number of tokens."""
    if not is_tensor(argument):
        return static(argument) or 0 if isinstance(argument, Node) else argument
    tensor = value(argument)
    sizes, strides = (
        tuple(static(n) or 0 for n in each) for each in (tensor.shape, tensor.stride())
    )
    return Layout(sizes, strides, tensor.dtype)
