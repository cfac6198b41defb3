"""Humming's product on 4-bit weights  ->  ir.scaled_linear

One op compiles a layer's kernels from its description in JSON, and another launches one of them.
"""

import json
from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_kernels.quant.four_bit import FP4, SIGN_MAGNITUDE
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import sliced
from fusion_patterns.graph.nodes import aten, dtype, named_arguments, shape
from fusion_patterns.idioms.quant.operands import transposed
from fusion_patterns.idioms.quant.packed import GRIDS, QUANTISED_TOO, HostCall, PackedMatmul

_ROLES = {
    "configs": "kernels", "a": "x", "b": "weights", "bs": "weight_scales", "bs2": "weight_factors",
    "bzp": "weight_zeros", "bias": "biases", "c": "out", "locks": "workspace", "top_k": "setting",
    "valid_shape_m": "setting", "should_check_tensor": "setting",
}  # fmt: skip
TYPES = {"uint4": "uint4", "float4e0m3": SIGN_MAGNITUDE, "float4e2m1": FP4}
_TILE_COLUMNS = 16


def unsupported(layer: dict[str, Any]) -> str | None:
    """Why we cannot read a layer of this description, be it dense or of experts."""
    if layer["b_dtype"] not in TYPES:
        return "the weights are packed for Humming, and are not INT4 or FP4"
    if layer["a_dtype"] != layer["c_dtype"]:
        return QUANTISED_TOO
    if layer["weight_scale_type"] not in ("group", "channel"):
        return f"Humming has a scale for each {layer['weight_scale_type']}"
    if layer["weight_scale_2_type"] not in ("none", "tensor"):
        return "Humming has a second scale for each row, as it does when global scales differ"
    if layer["is_fp_zero_point"]:
        return "Humming's zero points are floats"
    if (layer["bs_dtype"], layer["c_dtype"]) == ("float8e8m0", "float16"):
        return "for float16, Humming keeps MXFP4's scales in a form that we do not read"
    return None


class HummingMatmul(PackedMatmul):
    ops = ("humming::launch_kernel.out",)
    baseline = Baseline.HUMMING

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        if 0 not in results:
            return None
        ops, out, kernels = torch.ops.humming, results[0], given["configs"]
        if kernels.target is not ops.prepare_kernels.default:
            raise Refusal("the graph does not describe Humming's layer")
        settings = {k: v for k, v in named_arguments(kernels).items() if k != "device_guard"}
        layer = json.loads(settings["layer_config"])
        if reason := unsupported(layer):
            raise Refusal(reason)
        if json.loads(settings.get("compute_config") or "{}").get("use_batch_invariant"):
            raise Refusal("Humming is set to be batch invariant, and our kernels are not")
        given = {**given, "configs": (kernels.target, *settings.items())}
        call = HostCall(ops.launch_kernel.out, given, _ROLES, {})
        stored: dict[str, Any] = {"packing": "humming", "weight_type": TYPES[layer["b_dtype"]]}
        if stored["weight_type"] == "uint4" and "weight_zeros" not in call.found:
            stored["weight_zero"] = 8.0

        # Padded columns are the last tiles and groups. Padded rows are computed, and cut off.
        k = layer["shape_k"] - layer["pad_shape_k"]
        group = layer["weight_scale_group_size"] or k
        if k % group or k % _TILE_COLUMNS:
            raise Refusal("Humming's padding starts within a group or a tile")
        views = {"weights": sliced(rewriter, given["b"], range(k // _TILE_COLUMNS), 0)}
        for role in (role for role in GRIDS if role in call.found):
            grid = sliced(rewriter, call.found[role], range(k // group), 0)
            views[role] = transposed(rewriter, grid)
        product = call.emit(rewriter, views, layer["shape_n"], dtype(out), stored)
        replaced = {out: sliced(rewriter, product, range(shape(out)[1]))}
        if 1 in results:  # Humming leaves its locks as it found them.
            replaced[results[1]] = rewriter.emit(aten.alias.default, given["locks"])
        return replaced
