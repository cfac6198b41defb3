"""Reading a write to a static KV cache, and letting Inductor make our op's write in place.

In a functional graph the write is an `index_put` or a `slice_scatter` that returns a new cache, and
a closing `copy_` of that into the old one. Our op goes into `auto_functionalized` on the cache
input itself, and the `copy_` stays: that is the one form that Inductor makes a write in place.
"""

from collections.abc import Collection, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from fusion_patterns.engine.matching import Bindings, Reader, Term, custom_term, match_all, op_term
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.graph.arithmetic import is_plain_add
from fusion_patterns.graph.layout import (
    axes_of,
    consumers,
    is_rearrangement,
    long_axes,
    storage_of,
    storage_owner,
    unreshaped,
)
from fusion_patterns.graph.nodes import (
    CAST,
    argument,
    aten,
    describe,
    dtype,
    is_call,
    is_float_cast,
    is_tensor,
    named_arguments,
    operand,
    outputs_of,
    prims,
    same_shape,
    shape,
    static,
    users,
    value,
)
from fusion_patterns.idioms.attention.terms import SWAP

_BY_INDEX = (aten.index_put.default, aten._unsafe_index_put.default)
_WRITES = (*_BY_INDEX, aten.slice_scatter.default)
_OTHER_WRITES = (
    aten.copy_.default,
    aten.select_scatter.default,
    aten.scatter.src,
    aten.as_strided_scatter.default,
)
_ON_THE_WAY = (CAST, aten.copy.default, aten.expand.default, aten.select.int)

Slots = Node | range | tuple[Any, Any]
"""An index tensor, a slice, or the bounds of a slice that are not both known."""


def slots_argument(rewriter: Rewriter, slots: Slots, cache: Node) -> Node:
    """The slots as our ops take them. Consecutive slots are given by the first alone."""
    if isinstance(slots, Node):
        return _first_slot(slots) or slots
    start = slots.start if isinstance(slots, range) else slots[0]
    options = {"dtype": torch.int64, "device": value(cache).device}
    # All layers share one, so that it takes a single launch.
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.full.default):
        if (node.args, node.kwargs) == (([], start), options):
            return node
    return rewriter.emit(aten.full.default, [], start, **options)


def writes_of(node: Node, steps: int = 0) -> list[Node]:
    """The nodes that put `node`'s values into a graph input, after up to `steps` pointwise ops."""
    found = []
    for user in users(node):
        if is_call(user, *_WRITES, *_OTHER_WRITES):
            found += [user] if operand(user) is not node and _is_input(operand(user)) else []
        elif is_rearrangement(user) or is_call(user, *_ON_THE_WAY):
            found += writes_of(user, steps)
        elif steps and torch.Tag.pointwise in getattr(user.target, "tags", ()):
            found += writes_of(user, steps - 1)
    return found


def _is_input(node: Node) -> bool:
    """Whether it is a graph input, or a view of one, perhaps after earlier writes."""
    while is_call(node := storage_owner(node), *_WRITES, *_OTHER_WRITES):
        node = operand(node)
    return node.op == "placeholder"


def slots_of(write: Node) -> Any:
    """Which entries of axis 2 a write of a cache's kind goes to; otherwise `None`."""
    if not is_call(write, *_WRITES) or len(shape(write)) != 4:
        return None
    if write.target in _BY_INDEX:
        *skipped, slots = operand(write, 1)
        is_index = skipped == [None, None] and len(shape(slots)) == 1
        return slots if is_index and dtype(slots).itemsize >= 4 else None
    if argument(write, 2, "dim", 0) not in (2, -2) or argument(write, 5, "step", 1) != 1:
        return None
    start, end = argument(write, 3, "start") or 0, argument(write, 4, "end")
    if (size := static(shape(write)[2])) and not any(isinstance(n, Node) for n in (start, end)):
        return range(size)[start:end]
    # A slice clamps a start that is too far from the end, and our op would not.
    is_forward = statically_known_true((value(start) if isinstance(start, Node) else start) >= 0)
    return (start, end) if is_forward else None


def k_writes(rewriter: Rewriter, rope: Node) -> list[Node]:
    """The first write of a result of `qk_norm_rope`. Its second result is the likelier k."""
    results = outputs_of(rope)
    writes = [
        write for index in sorted(results, reverse=True) for write in writes_of(results[index])
    ]
    if not writes:
        _refuse_other_caches(results.values())
    return writes[:1]


def v_writes(rewriter: Rewriter, rope: Node) -> list[Node]:
    """The write nearest to k's that has the same slots. Later layers have been fused already."""
    (k_write,) = k_writes(rewriter, rope)
    if isinstance(slots := slots_of(k_write), Node):
        near = sorted(slots.users)
    else:
        near = rope.graph.find_nodes(op="call_function", target=aten.slice_scatter.default)
    if not (others := [each for each in near if each is not k_write and slots_of(each) == slots]):
        raise Refusal("no v is written to the same slots as k")
    return [next((write for write in others if write > k_write), others[-1])]


def latent_writes(rewriter: Rewriter, rope: Node, index: int) -> list[Node]:
    """The first write of the result `index` of `mla_rope`, if its latent and key both have one."""
    results = outputs_of(rope)
    writes = {i: writes_of(results[i])[:1] if i in results else [] for i in (1, 2)}
    if all(writes.values()):
        return writes[index]
    _refuse_other_caches(results.values())
    if any(writes.values()):
        raise Refusal("only one of the latent and the rotated key is written to a cache")
    return []


def _fit_write(
    cache_term: Term, node: Node, bound: Bindings, slots_term: Term, values_term: Term, label: str
) -> Iterator[Bindings]:
    """Refuses a write that cannot happen in place."""
    if (slots := slots_of(node)) is None:
        raise Refusal(f"{label} is not written as cache[:, :, slots] = {label}")
    cache, own, rest = operand(node), {node}, None
    if node.target in _BY_INDEX:
        if argument(node, 3, "accumulate"):
            raise Refusal(f"{label} is added to the cache, not stored")
        values, tokens = operand(node, 2), shape(slots)[0]
    else:
        values, tokens = operand(node, 1), shape(operand(node, 1))[2]
        if is_call(values, aten.copy.default):  # It takes only a shape from the cache's slice.
            values, rest = operand(values, 1), operand(values)
            own |= {rest} if users(rest) == [operand(node, 1)] else set()
    sizes = (1,) * (4 - len(shape(values))) + shape(values)
    if not same_shape(sizes, (*shape(cache)[:2], tokens, shape(cache)[3])):
        raise Refusal(f"{label} is broadcast into the cache")
    others = [user for user in users(cache) if user not in own]
    commits = [user for user in others if is_call(user, aten.copy_.default)]
    if cache.op != "placeholder" or [commit.args[:2] for commit in commits] != [(cache, node)]:
        raise Refusal(f"the {label} cache is not a graph input that this write alone updates")
    if readers := [user for user in others if user not in commits]:
        raise Refusal(f"{describe(readers[0])} reads the {label} cache as it was before the write")
    if static(shape(cache)[2]) == 0:
        raise Refusal(f"the {label} cache has no slots")
    if may_overlap(cache):
        raise Refusal(f"the {label} cache may overlap another input of the graph")
    values = operand(values) if is_float_cast(values) else values
    return match_all([(cache_term, cache), (values_term, values), (slots_term, slots)], bound)


@custom_term(_fit_write)
def written(cache: Tensor, slots: Tensor, values: Tensor, label: str) -> Tensor:
    """`cache` after `cache[:, :, slots] = values`. Reasons call the values `label`.

    They are [batch, heads, tokens, dim], perhaps without leading axes of size 1, before any cast.
    """
    return cache.index_copy_(2, slots, values)


def _read_heads_first(rewriter: Rewriter, values: Node) -> Iterator[dict[str, Any]]:
    source, axes = axes_of(values)
    source_lacks, values_lack = 4 - len(shape(source)), 4 - len(shape(values))
    if axes == {axis: SWAP[axis + values_lack] - source_lacks for axis in long_axes(values)}:
        yield {"x": source}


@op_term((), _read_heads_first)
def heads_first(x: Tensor) -> Tensor:
    """[batch, tokens, heads, dim], or that without a batch, in a cache's order of axes."""
    return x.reshape(-1, *x.shape[-3:]).transpose(1, 2)


def _read_single_head(rewriter: Rewriter, values: Node) -> Iterator[dict[str, Any]]:
    rows = unreshaped(values)
    sizes = (1,) * (4 - len(shape(values))) + shape(values)
    if same_shape(sizes, (*(shape(rows)[:-2] or [1]), 1, *shape(rows)[-2:])):
        yield {"rows": rows}


@op_term((), _read_single_head)
def single_head(rows: Tensor) -> Tensor:
    """[batch, tokens, dim], or that without a batch, as the one head of a cache."""
    return rows.reshape(-1, 1, *rows.shape[-2:])


def is_vllm_op(node: Node, name: str) -> bool:
    """By name, since vLLM defines its writes only when its layers are imported."""
    return getattr(node.target, "name", str)() == f"vllm::{name}"


def vllm_arguments(name: str) -> Reader:
    return lambda rewriter, node: [named_arguments(node)] if is_vllm_op(node, name) else []


def _refuse_other_caches(results: Collection[Node]) -> None:
    """Give the reason, if RoPE's results reach a cache in a way that we do not fuse."""
    if any(writes_of(result, steps=4) for result in results):
        raise Refusal("k is scaled or otherwise changed between RoPE and the cache")
    cats = [r for result in results for r in consumers(result) if is_call(r, aten.cat.default)]
    if any(argument(cat, 1, "dim", 0) in (2, -2) for cat in cats):
        raise Refusal("the cache grows by concatenation; a StaticCache is written in place")


def _first_slot(slots: Node) -> Node | None:
    """`start`, if `slots` is `arange(n) + start`."""
    for steps, start in (slots.args, slots.args[::-1]) if is_plain_add(slots) else ():
        counts = is_call(steps, prims.iota.default) and steps.kwargs["start"] == 0
        if counts and steps.kwargs["step"] == 1 and is_tensor(start) and not shape(start):  # type: ignore[union-attr]
            alike = value(start).device == value(slots).device
            return start if alike and dtype(start) == dtype(slots) else None
    return None


_sharers: WeakKeyDictionary[Node, tuple[int, list[torch.Tensor]]] = WeakKeyDictionary()
"""For a graph input, the fake inputs in its storage, and its own place among them."""


def _in_same_storage(cache: Node) -> list[torch.Tensor]:
    """The other inputs that lay in the cache's storage when the graph was traced."""
    if cache not in _sharers:  # One pass over the inputs serves every layer.
        by_storage: dict[int, list[torch.Tensor]] = {}
        for node in filter(is_tensor, cache.graph.find_nodes(op="placeholder")):
            sharers = by_storage.setdefault(storage_of(value(node)), [])
            _sharers[node] = len(sharers), sharers
            sharers.append(value(node))
    own, sharers = _sharers[cache]
    return sharers[:own] + sharers[own + 1 :]


def may_overlap(cache: Node) -> bool:
    """Whether a graph input may share memory with another."""
    return not all(_are_apart(value(cache), other) for other in _in_same_storage(cache))


def _are_apart(a: torch.Tensor, b: torch.Tensor) -> bool:
    def ends_before(x: torch.Tensor, y: torch.Tensor) -> bool:
        last = x.storage_offset() + sum(
            (n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True)
        )
        return guard_or_false((last + 1) * x.itemsize <= y.storage_offset() * y.itemsize)

    return ends_before(a, b) or ends_before(b, a)


def separate_caches(graph: Graph) -> None:
    """Give each cache that our ops write a fake storage of its own.

    Inductor writes an input in place only if nothing else in its storage is in use, and otherwise
    clones it. Caches that are parts of one tensor do not overlap: `written` has made sure.
    """
    for node in graph.find_nodes(op="call_function", target=auto_functionalized):
        op = operand(node)
        written = [p.name for p in op._schema.arguments if p.is_write and op.namespace == "fusion"]
        for cache in (node.kwargs[name] for name in written):
            if is_tensor(cache) and cache.op == "placeholder" and _is_separable(cache):
                old = value(cache)
                with old.fake_mode:
                    whole = old.new_empty(old.untyped_storage().nbytes() // old.itemsize)
                    cache.meta["val"] = whole.as_strided(
                        old.shape, old.stride(), old.storage_offset()
                    )


def _is_separable(cache: Node) -> bool:
    others = _in_same_storage(cache)
    return bool(others) and all(_are_apart(value(cache), other) for other in others)
