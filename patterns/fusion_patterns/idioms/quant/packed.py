"""Another library's product on packed 4-bit weights  ->  ir.scaled_linear

A packing is that library's private matter and may change with any release. So a layer is taken only
if `packing_check.py` finds that both ops agree on one of its kind.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import aten, dtype, is_tensor, shape, static, value, width
from fusion_patterns.idioms.quant.four_bit import FourBitIdiom
from fusion_patterns.idioms.quant.packing_check import Kind, Layout, disagreement
from fusion_patterns.idioms.vllm_ops import HostOp

GRIDS = ("weight_scales", "weight_zeros", "weight_offsets")
QUANTISED_TOO = "the activations are quantised too"
_TENSORS = ("weights", *GRIDS, "biases", "weight_factors", "x_order")
_KIND = "fusion_packed_kind"


class PackedMatmul(HostOp, FourBitIdiom):
    """Its `raised` emits the product through a `HostCall`."""

    reads_complex = True  # Inductor's matcher skips a node with MXFP4's scales too.

    def last_check(self, op: Node, target: Target) -> str | None:
        return super().last_check(op, target) or disagreement(op.meta.pop(_KIND))


class HostCall:
    """`roles` say what each argument is to `quant_matmul`, or else to the check.

    Any other argument must be absent, and `reasons` may say why.
    """

    def __init__(
        self, op: Any, given: dict[str, Any], roles: Mapping[str, str], reasons: Mapping[str, str]
    ) -> None:
        present = {name: each for name, each in given.items() if _is_given(each)}
        for name in sorted(present.keys() - roles.keys()):
            unknown = f"{op.name()} is given {name}, which quant_matmul does not take"
            raise Refusal(reasons.get(name, unknown))
        self.op, self.given, self.roles = op, given, roles
        self.found = {roles[name]: each for name, each in present.items()}
        sizes = [n for role in _TENSORS if role in self.found for n in shape(self.found[role])]
        if not width(self.found["x"]) or None in map(static, sizes):
            raise Refusal("the weight's size is symbolic")

    def emit(
        self,
        rewriter: Rewriter,
        views: dict[str, Node],
        rows: Any,
        result: torch.dtype,
        stored: dict[str, Any],
    ) -> Node:
        """`views` are of the arguments that we do not take as they are. The weight may be flat."""
        x, found = self.found["x"], self.found
        views = {role: found[role] for role in _TENSORS if role in found} | views
        if (rows := static(rows)) is None:
            raise Refusal("the weight's size is symbolic")
        weight = value(views["weights"])
        if not weight.is_contiguous() or 2 * weight.numel() * weight.itemsize != rows * shape(x)[1]:
            raise Refusal(f"the weight is not in the {stored['packing']} packing that we know")
        views["weights"] = reshaped(rewriter, views["weights"], (rows, weight.numel() // rows))
        if dtype(scales := views["weight_scales"]) == torch.float8_e8m0fnu:
            views["weight_scales"] = rewriter.emit(aten.view.dtype, scales, torch.uint8)
        read = []
        for role, view in views.items():
            source = role if role in found else "weight_scales"  # Offsets may lie among those.
            offset = value(view).storage_offset() - value(found[source]).storage_offset()
            read.append((role, source, _described(view), int(offset)))
        product = rewriter.emit(
            ir.scaled_linear, x, views.pop("weights"), views.pop("weight_scales"),
            views.pop("biases", None), None, dtype=result, **stored, **views,
        )  # fmt: skip
        given = (
            (name, self.roles.get(name), _described(each)) for name, each in self.given.items()
        )
        product.meta[_KIND] = Kind(
            self.op, tuple(given), tuple(read), tuple(stored.items()), value(x).device
        )
        return product


def _is_given(argument: Any) -> bool:
    """Marlin takes an empty tensor for an absent one."""
    if is_tensor(argument):
        return static(value(argument).numel()) != 0
    return argument is not None and argument is not False


def _described(argument: Any) -> Any:
    """With 0 for what depends on the number of tokens."""
    if not is_tensor(argument):
        return static(argument) or 0 if isinstance(argument, Node) else argument
    tensor = value(argument)
    sizes, strides = (
        tuple(static(n) or 0 for n in each) for each in (tensor.shape, tensor.stride())
    )
    return Layout(sizes, strides, tensor.dtype)
