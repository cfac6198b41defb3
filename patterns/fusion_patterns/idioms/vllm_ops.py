"""vLLM's IR ops and `_C` custom ops  ->  the canonical ops

They are found by name, if something has defined them: nothing here imports vLLM.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_patterns import ir
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.views import reshaped, sliced
from fusion_patterns.graph.nodes import (
    aten,
    called_op,
    dtype,
    named_arguments,
    outputs_of,
    shape,
    width,
)
from fusion_patterns.idioms.gate import GateIdiom
from fusion_patterns.idioms.rms_norm import RMSNormIdiom, emit_rms_norm
from fusion_patterns.idioms.rope.real import RopeIdiom


class HostOp(Step):
    """Raises the ops in `ops`, whether they are functional or write into their arguments."""

    ops: ClassVar[Sequence[str]]

    def __init__(self) -> None:
        names = (name.split("::") for name in self.ops)
        packets = [getattr(getattr(torch.ops, space), name, None) for space, name in names]
        self.anchors = [auto_functionalized, *(p.default for p in packets if p is not None)]

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        op, wrapped = called_op(node), node.target is auto_functionalized
        if op.name() not in self.ops or (op._schema.is_mutable and not wrapped):
            return None
        if wrapped:  # The op's `None` comes first, then what it wrote.
            results = {index - 1: result for index, result in outputs_of(node).items()}
        else:
            results = outputs_of(node) if len(op._schema.returns) > 1 else {0: node}
        return self.raised(rewriter, op.name(), named_arguments(node), results)

    @abstractmethod
    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        """`replacement`, from the op's arguments by name and its results by position."""


def emit_residual_add(rewriter: Rewriter, x: Node, residual: Node) -> Node:
    if dtype(residual) != dtype(x):
        raise Refusal("the norm's input and its residual differ in dtype")
    return rewriter.emit(aten.add.Tensor, x, residual)


def halves_of(packed: Node) -> list[range]:
    """The columns of the first half and of the second."""
    whole = range(width(packed) or 0)
    return [whole[: len(whole) // 2], whole[len(whole) // 2 :]]


def emit_lookup(rewriter: Rewriter, table: Node, positions: Node) -> list[Node]:
    """cos and sin as [tokens, 1, pairs], from a table whose rows hold both."""
    angles = rewriter.emit(aten.index.Tensor, table, [positions])
    angles = rewriter.emit(aten.unsqueeze.default, angles, 1)
    return [sliced(rewriter, angles, half) for half in halves_of(table)]


class VllmNorm(HostOp, RMSNormIdiom):
    ops = (
        "vllm_ir::rms_norm",
        "vllm_ir::fused_add_rms_norm",
        "_C::rms_norm",
        "_C::fused_add_rms_norm",
    )

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        x = given.get("x") or given["input"]
        if given.get("variance_size") not in (None, width(x)):
            raise Refusal("the norm takes its variance from part of each row")
        if 0 not in results:
            return None
        replaced = {}
        if (residual := given.get("x_residual", given.get("residual"))) is not None:
            x = emit_residual_add(rewriter, x, residual)
            replaced = {results[1]: x} if 1 in results else {}
        normed = emit_rms_norm(rewriter, x, given["weight"], None, given["epsilon"], results[0])
        return {results[0]: normed, **replaced}


class VllmRope(HostOp, RopeIdiom):
    ops = (
        "vllm_ir::rotary_embedding",
        "vllm_ir::rotary_embedding_query_only",
        "_C::rotary_embedding",
        "vllm::flashinfer_rotary_embedding",
    )

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        positions, table, head_dim = given["positions"], given["cos_sin_cache"], given["head_size"]
        if given.get("rope_dim_offset"):
            raise Refusal("the rotation starts inside the head")
        if given.get("key") is None:
            raise Refusal("only one tensor is rotated, not a q and a k")
        if results.keys() != {0, 1}:
            raise Refusal("only one of the rotated q and k is used")
        if len(shape(positions)) != 1 or not (rotary_dim := width(table)):
            raise Refusal("the positions are not one for each token")
        tokens = shape(given["query"])[0]
        cos, sin = emit_lookup(rewriter, table, positions)
        replaced = {}
        for index, x in enumerate((given["query"], given["key"])):
            heads = torch.Size(shape(x)[1:]).numel() // head_dim
            x = reshaped(rewriter, x, (tokens, heads, head_dim))
            rotated = rewriter.emit(
                ir.rope, x, cos, sin, rotary_dim=rotary_dim, dtype=dtype(x),
                interleaved=not given["is_neox"], inverse=bool(given.get("inverse")),
            )  # fmt: skip
            replaced[results[index]] = reshaped(rewriter, rotated, shape(results[index]))
        return replaced


class VllmGate(HostOp, GateIdiom):
    _ACTIVATIONS: ClassVar[dict[str, str]] = {
        "_C::silu_and_mul": "silu",
        "_C::mul_and_silu": "silu",
        "_C::silu_and_mul_with_clamp": "silu",
        "_C::swigluoai_and_mul": "silu",
        "_C::gelu_and_mul": "gelu",
        "_C::gelu_tanh_and_mul": "gelu_tanh",
    }
    ops = tuple(_ACTIVATIONS)

    def raised(
        self, rewriter: Rewriter, op: str, given: dict[str, Any], results: dict[int, Node]
    ) -> dict[Node, Node] | None:
        packed, result = given["input"], results[0]
        halves, up_offset = halves_of(packed), 0.0
        if op == "_C::mul_and_silu":
            halves.reverse()
        elif op == "_C::swigluoai_and_mul":
            whole = range(width(packed) or 0)
            halves, up_offset = [whole[0::2], whole[1::2]], 1.0
        gated = rewriter.emit(
            ir.gate, *(sliced(rewriter, packed, half) for half in halves),
            activation=self._ACTIVATIONS[op], limit=given.get("limit"),
            alpha=given.get("alpha", 1.0), up_offset=given.get("beta", up_offset),
            dtype=dtype(result), like=result,
        )  # fmt: skip
        return {result: gated}
