"""Our two RoPE ops as terms, for the rules that fold a cache write into them."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusion_kernels.mla.rope import MlaRope
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_patterns import ir
from fusion_patterns.engine.matching import Term, op_term
from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.graph.nodes import is_call, named_arguments, operand


def _by_name(rewriter: Rewriter, node: Node) -> list[dict[str, Any]]:
    return [named_arguments(node)]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, kept: int = 0) -> Tensor:
    options = {"rotary_dim": x.shape[-1] - kept, "interleaved": False, "inverse": False}
    end = ir.rope(x[..., kept:], cos, sin, **options, dtype=x.dtype)  # type: ignore[arg-type]
    return torch.cat((x[..., :kept], end), -1) if kept else end


@op_term([QKNormRope.overload], _by_name)
def qk_norm_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """With any options. On tensors, it is code that becomes this op."""
    return _rotated(q, cos, sin), _rotated(k, cos, sin)


@op_term([MlaRope.overload], _by_name)
def mla_rope(
    q: Tensor, latent: Tensor, k_rope: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    """With any options. On tensors, it is code that becomes this op."""
    q = _rotated(q, cos, sin, kept=q.shape[-1] - k_rope.shape[-1])
    latent = F.rms_norm(latent, latent.shape[-1:], eps=1e-6)
    return q, latent, _rotated(k_rope[:, None], cos, sin).squeeze(1)


def latent_and_key(down: Any, widths: Sequence[int]) -> Sequence[Any]:
    """The op takes the two apart, but it is only made of two that lie in one projection."""
    return (Term(), Term()) if isinstance(down, Term) else down.split(widths, -1)


def _read_result(rewriter: Rewriter, node: Node) -> Iterator[dict[str, Any]]:
    if is_call(node, operator.getitem):
        yield {"results": operand(node), "index": operand(node, 1)}


@op_term((), _read_result)
def result(results: Sequence[Tensor], index: int) -> Tensor:
    return results[index]


def with_k_as(node: Node, k_index: int) -> dict[str, Any]:
    """The arguments of a `qk_norm_rope` node, with q and k swapped if k is its first result.

    With as many k heads as q heads, only what reads the results tells the two apart.
    """
    arguments = vars(QKNormRope.bind(*node.args, **node.kwargs))
    for suffix in ("", "_weight", "_bias") if k_index == 0 else ():
        q, k = f"q{suffix}", f"k{suffix}"
        arguments[q], arguments[k] = arguments[k], arguments[q]
    if k_index == 0 and arguments["k_dtype"] is not None:
        arguments["out_dtype"], arguments["k_dtype"] = arguments["k_dtype"], arguments["out_dtype"]
    return arguments


def results_for(rewriter: Rewriter, fused: Node, old: Sequence[Node | None]) -> dict[Node, Node]:
    """Pair each old node with the result of `fused` that has its index."""
    return {each: rewriter.item(fused, index) for index, each in enumerate(old) if each is not None}
