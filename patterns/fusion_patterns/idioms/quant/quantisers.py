"""The quantisers that read a norm, a gate or attention, for the rules that fuse the two."""

from dataclasses import fields
from typing import Any

import torch
from torch.fx import Node

from fusion_kernels.quant.ops import QuantisedResult, Quantize
from fusion_kernels.runtime.op import FP8, Op
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.target import Target
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import consumers, same_rows, unreshaped
from fusion_patterns.graph.nodes import describe, is_call, operand, outputs_of, shape, width


def lacks_fp8(steps: torch.dtype, target: Target) -> str | None:
    return f"{target.card.arch} has no FP8" if steps == FP8 and not target.card.has_fp8 else None


def require_own_rows(quantiser: Node, source: Node, what: str) -> None:
    if same_rows(x := operand(quantiser)) is not source:
        raise Refusal(f"{what} is quantised in rows of {width(x)}, which are not its own")


def equal_quantisers(quantiser: Node, source: Node, what: str) -> list[Node]:
    """The readers of `source`, which must all be like `quantiser`. `what` names it in a reason."""
    readers = sorted(set(consumers(source)))
    for reader in readers:
        if not is_call(reader, Quantize.overload):
            raise Refusal(f"{describe(reader)} also reads {what}, before it is quantised")
        if _key(reader) != _key(quantiser):
            raise Refusal(f"{what} is quantised in more than one way")
    return readers


def fuse_quantisers(
    rewriter: Rewriter, op: type[Op], quantisers: list[Node], **arguments: Any
) -> tuple[Node, dict[Node, Node]]:
    """Emit `op` with the quantisers' scheme. Returns it, and what replaces their results."""
    fused = rewriter.emit_op(op, **arguments, **_options(quantisers[0]))
    items = [rewriter.item(fused, index) for index in range(2)]
    olds = [pair for each in quantisers for pair in outputs_of(each).items()]
    return fused, {old: reshaped(rewriter, items[index], shape(old)) for index, old in olds}


def _options(node: Node) -> dict[str, Any]:
    call = Quantize.bind(*node.args, **node.kwargs)
    return {field.name: getattr(call, field.name) for field in fields(QuantisedResult)}


def _key(node: Node) -> Any:
    return unreshaped(operand(node)), width(operand(node)), _options(node)
