"""Reading a state that is a graph input and is overwritten whole, and a step's result.

As for a cache (`cache_writes.py`), our op goes into `auto_functionalized` on the input itself, and
the closing `copy_` stays.
"""

import operator
from collections.abc import Iterable, Iterator

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_kernels.runtime.op import Op
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.layout import COPIES, is_rearrangement, storage_owner, unreshaped
from fusion_patterns.graph.nodes import (
    aten,
    called_op,
    dtype,
    is_call,
    is_float_cast,
    operand,
    same_shape,
    same_size,
    shape,
    sole_user,
    users,
    value,
)
from fusion_patterns.idioms.cache_writes import may_overlap

_OVERWRITES = (aten.copy.default, aten.select_scatter.default)


def commit_of(state: Node) -> Node | None:
    """The one `copy_` into a graph input."""
    writes = [x for x in state.users if is_call(x, aten.copy_.default) and operand(x) is state]
    return writes[0] if state.op == "placeholder" and len(writes) == 1 else None


def stored_in(state: Node) -> Node | None:
    """What the graph leaves in a graph input, before it is rounded to that input's dtype."""
    if (commit := commit_of(state)) is None:
        return None
    node, lossless = operand(commit, 1), (dtype(state), torch.float32)
    while True:
        if is_call(node, aten.copy.default) and dtype(node) in lossless:
            node = operand(node, 1)
        elif is_call(node, *COPIES) or (is_float_cast(node) and dtype(node) in lossless):
            node = operand(node)
        else:
            return node if same_shape(shape(node), shape(state)) else None


def followers(node: Node) -> Iterator[Node]:
    """`node`, then each sole user that has its elements in their order, in any dtype."""
    yield node
    while user := sole_user(node):
        if is_call(user, *_OVERWRITES):
            holds = operand(user, 1) is node and dtype(user) == dtype(node)
        elif is_rearrangement(user):
            holds = unreshaped(user) is unreshaped(node)
        else:
            holds = is_float_cast(user) or is_call(user, aten.select.int)
        if not (holds and same_size(value(user).numel(), value(node).numel())):
            return
        yield (node := user)


def result_of(node: Node) -> Node:
    """Where a float32 result is rounded, if nothing else happens to it before; or else `node`."""
    casts = (each for each in followers(node) if dtype(each) != dtype(node))
    return next(casts, node) if dtype(node) == torch.float32 else node


def checked_write(state: Node, new: Node | None, result: Node, operands: Iterable[Node]) -> Node:
    """The node that is copied into the state.

    Refuses unless that is `new`, and the state serves only for it and for `result`.
    """
    if (commit := commit_of(state)) is None:
        raise Refusal("the state is not a graph input that this step updates in place")
    if new is None or stored_in(state) is not new:
        raise Refusal("the state is overwritten with something other than this step's result")
    if may_overlap(state):
        raise Refusal("the state may overlap another input of the graph")
    last, seen, pending = max(result, operand(commit, 1)), {state, result, commit}, [state]
    while pending:
        for user in set(users(pending.pop())) - seen:
            if user > last or not user.users:
                raise Refusal("the old or the new state has a second consumer")
            seen.add(user)
            pending.append(user)
    if not seen.isdisjoint(operands):
        raise Refusal("an operand of the step is computed from its state")
    return operand(commit, 1)


def in_place(rewriter: Rewriter, call: Op, result: Node, write: Node) -> dict[Node, Node]:
    """Emit an op that returns `result`, and writes its state as `checked_write` has found."""
    fused = rewriter.emit(auto_functionalized, call.overload, **vars(call))
    out = reshaped(rewriter, rewriter.item(fused, 0), shape(result))
    return {result: out, write: rewriter.item(fused, 1)}


def follows_recurrence(node: Node) -> bool:
    """Whether an op's first operand is the result of `gated_recurrence`."""
    item = storage_owner(operand(node))
    return is_call(item, operator.getitem) and called_op(operand(item)) is GatedRecurrence.overload
