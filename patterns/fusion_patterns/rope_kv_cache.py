"""qk_norm_rope, then cache[:, :, slots] = k and the same for v  ->  fusion.rope_kv_cache

In a functional graph the write is an `index_put` that returns a new cache, and a closing `copy_`
of that into the old one. The op goes into `auto_functionalized` on the cache input itself, and the
`copy_` stays: that is the one form that Inductor turns back into a write in place.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_patterns.base import GraphPattern
from fusion_patterns.idioms.arithmetic import is_plain_add
from fusion_patterns.layout import axes_of, consumers, long_axes
from fusion_patterns.nodes import (
    CAST,
    argument,
    aten,
    describe,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    operand,
    outputs_of,
    prims,
    same_shape,
    shape,
    users,
)
from fusion_patterns.qk_norm_rope import QKNormRopeFusionPattern
from fusion_patterns.rewriter import Refusal, Rewriter
from fusion_patterns.views import permuted

WRITES = (aten.index_put.default, aten._unsafe_index_put.default)
_HEADS_FIRST = [0, 2, 1, 3]


class RopeKVCacheFusionPattern(GraphPattern):
    name = "rope_kv_cache"
    anchors = (QKNormRope.overload,)

    def get_inputs(self) -> list[Tensor]:
        caches = [torch.randn(1, 2, 9, 16) for _ in "kv"]
        return [*caches, torch.arange(5), *QKNormRopeFusionPattern().get_inputs()]

    def pattern(self, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *inputs: Tensor) -> Tensor:
        q, k, v = QKNormRopeFusionPattern().pattern(*inputs)
        k_cache.index_copy_(2, slots, k.transpose(0, 1)[None])
        v_cache.index_copy_(2, slots, v.transpose(0, 1)[None])
        return q

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        results = outputs_of(node)
        writes = [
            (index, reader)
            for index in sorted(results, reverse=True)
            for reader in consumers(results[index], through=(CAST,))
            if is_call(reader, *WRITES)
        ]
        if not writes:
            refuse_if_appended(results.values())
            return None
        k_index, k_write = writes[0]
        k, slots = results[k_index], check_write(k_write, "k")
        _check_layout(k, k_write)
        v_write = _v_write(k_write, slots)
        check_write(v_write, "v")
        v = permuted(rewriter, _uncast(operand(v_write, 2)), _HEADS_FIRST)
        if len(shape(k)) == 3:
            v = rewriter.emit(aten.select.int, v, 0, 0)

        return_k = any(reader is not k_write for reader in consumers(k, through=(CAST,)))
        call = RopeKVCache.bind(
            **with_k_as(node, k_index), v=v, k_cache=operand(k_write),
            v_cache=operand(v_write), slots=first_slot(slots) or slots, return_k=return_k,
        )  # fmt: skip
        fused = rewriter.emit(auto_functionalized, RopeKVCache.overload, **vars(call))
        old = [results.get(1 - k_index), k if return_k else None, k_write, v_write]
        return {each: rewriter.item(fused, i) for i, each in enumerate(old) if each is not None}


def with_k_as(node: Node, k_index: int) -> dict[str, Any]:
    """The arguments of a `qk_norm_rope` node, with q and k swapped if k is its first result.

    With as many k heads as q heads, only what reads the results tells the two apart.
    """
    arguments = vars(QKNormRope.bind(*node.args, **node.kwargs))
    for suffix in ("", "_weight", "_bias") if k_index == 0 else ():
        q, k = f"q{suffix}", f"k{suffix}"
        arguments[q], arguments[k] = arguments[k], arguments[q]
    return arguments


def refuse_if_appended(results: Iterable[Node]) -> None:
    cats = [r for result in results for r in consumers(result) if is_call(r, aten.cat.default)]
    if any(argument(cat, 1, "dim", 0) in (2, -2) for cat in cats):
        raise Refusal("the cache grows by concatenation; a StaticCache is written in place")


def _uncast(node: Node) -> Node:
    return operand(node) if is_float_cast(node) else node


def check_write(write: Node, label: str) -> Node:
    """Make sure that `write` can happen in place, and return its slots."""
    cache, indices, values = operand(write), list(operand(write, 1)), operand(write, 2)
    slots = indices[-1]
    if len(shape(cache)) != 4 or indices[:-1] != [None, None] or len(shape(slots)) != 1:
        raise Refusal(f"{label} is not written as cache[:, :, slots] = {label}")
    if argument(write, 3, "accumulate"):
        raise Refusal(f"{label} is added to the cache, not stored")
    if not same_shape(shape(values), (*shape(cache)[:2], *shape(slots), shape(cache)[3])):
        raise Refusal(f"{label} is broadcast into the cache")
    others = [user for user in users(cache) if user is not write]
    commits = [user for user in others if is_call(user, aten.copy_.default)]
    if cache.op != "placeholder" or [commit.args[:2] for commit in commits] != [(cache, write)]:
        raise Refusal(f"the {label} cache is not a graph input that this write alone updates")
    if readers := [user for user in others if user not in commits]:
        raise Refusal(f"{describe(readers[0])} reads the {label} cache as it was before the write")
    return slots


def _check_layout(k: Node, write: Node) -> None:
    written = _uncast(operand(write, 2))
    source, axes = axes_of(written)
    missing_batch = 4 - len(shape(k))
    expected = {axis: _HEADS_FIRST[axis] - missing_batch for axis in long_axes(written)}
    if source is not k or axes != expected:
        raise Refusal("k is rearranged or converted between RoPE and the cache")


def _v_write(k_write: Node, slots: Node) -> Node:
    """The write beside k's, to the same slots. Later layers have been fused already."""
    others = sorted(u for u in slots.users if is_call(u, *WRITES) and u is not k_write)
    if not others:
        raise Refusal("no v is written to the same slots as k")
    return next((write for write in others if write > k_write), others[-1])


def first_slot(slots: Node) -> Node | None:
    """`start`, if `slots` is `arange(n) + start`. Passing that saves a kernel for the sum."""
    for steps, start in (slots.args, slots.args[::-1]) if is_plain_add(slots) else ():
        counts = is_call(steps, prims.iota.default) and steps.kwargs["start"] == 0
        if counts and steps.kwargs["step"] == 1 and is_tensor(start) and not shape(start):  # type: ignore[union-attr]
            alike = start.meta["val"].device == slots.meta["val"].device
            return start if alike and dtype(start) == dtype(slots) else None
    return None
