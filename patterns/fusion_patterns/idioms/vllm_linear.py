"""vLLM's op for the linear layers that it has tuned on Blackwell  ->  ir.matmul"""

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from fusion_kernels.cards.problem import Baseline
from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.graph.layout import PERMUTE
from fusion_patterns.graph.nodes import dtype, shape
from fusion_patterns.idioms.vllm_ops import HostOp

_TUNED = "fusion_passes_tuned_by_vllm"


class VllmSkinnyLinear(HostOp):
    name = "fused_linear"
    ops = ("vllm::cuda_skinny_unquantized_gemm",)

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        x, weight = given["x"], given["weight"]
        if len(shape(x)) != 2 or dtype(x) != dtype(weight):
            return None
        matrix = rewriter.emit(PERMUTE, weight, [1, 0])
        product = rewriter.emit(ir.matmul, x, matrix, like=results[0])
        product.meta[_TUNED] = True
        return {results[0]: product}


def keep_baseline(fused: Node, products: Iterable[Node]) -> None:
    """Note on an op whether one of the products that it replaces would run vLLM's own kernel."""
    fused.meta[_TUNED] = any(each.meta.get(_TUNED) for each in products)


def loses_to_vllm(fused: Node, target: Target) -> str | None:
    is_tuned = fused.meta.get(_TUNED)
    return target.loses_at(fused, "skinny_linear", Baseline.VLLM_LAYER) if is_tuned else None
