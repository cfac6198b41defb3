"""The parts of a hybrid model's layer that no rule takes. They are only reported."""

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.graph.labelled import Labelled, axes_named, both_orders
from fusion_patterns.graph.layout import consumers, storage_owner
from fusion_patterns.graph.nodes import (
    CAST,
    MUL,
    aten,
    called_op,
    is_call,
    named_arguments,
    operand,
    shape,
)
from fusion_patterns.idioms.hybrid.gates import EXP
from fusion_patterns.idioms.hybrid.states import stored_in


class UnreadMixer(Step):
    name = "linear_attention"
    anchors = (aten.cumsum.default, aten.copy_.default, auto_functionalized)

    def replacement(self, rewriter: Rewriter, node: Node) -> None:
        if is_call(node, aten.cumsum.default) and _is_chunks_decay(node):
            raise Refusal("a chunked scan over several tokens, as in a prefill, is left to PyTorch")
        if is_call(node, aten.copy_.default) and _decays_by_cell(operand(node)):
            raise Refusal("the state has no heads, and a decay for each cell, as in Mamba 1")
        if called_op(node) is GatedRecurrence.overload and (names := _computed_before(node)):
            raise Refusal(f"the recurrence has no form for the elementwise ops that give {names}")


def _is_chunks_decay(total: Node) -> bool:
    """Whether a running sum over [batch, heads, chunks, tokens] is the logarithm of a decay."""
    return len(shape(total)) >= 4 and any(is_call(x, EXP) for x in consumers(total, (CAST,)))


def _decays_by_cell(state: Node) -> bool:
    if len(shape(state)) != 3 or (stored := stored_in(state)) is None:
        return False
    new = Labelled(stored, axes_named("bvk", shape(state)), frozenset())
    return any(
        old.origin().node is state and {"v", "k"} <= power.names
        for term in new.operands_of(aten.add.Tensor)
        for old, kept in both_orders(term.operands_of(*MUL))
        for power in kept.operands_of(EXP)
    )


def _computed_before(fused: Node) -> str:
    given = named_arguments(fused)
    owners = {x: storage_owner(given[x]) for x in ("q", "k", "v", "decay", "beta") if given[x]}
    return ", ".join(name for name, node in owners.items() if _is_elementwise(node))


def _is_elementwise(node: Node) -> bool:
    return node.target is CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())
