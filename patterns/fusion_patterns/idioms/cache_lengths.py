"""Advancing the length counters of all cache layers in one kernel.

transformers keeps one counter for each layer of a `StaticCache`. Once our op is what reads them,
Inductor has nothing to fuse each `length += tokens` with, and would launch a kernel a layer.
"""

import operator
from collections import defaultdict

from torch.fx import Graph, Node

from fusion_kernels.mla.rope import MlaRopeCache
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_patterns.graph.nodes import aten, is_call, operand, shape, value

_WRITERS = (RopeKVCache.overload,), (MlaRopeCache.overload,)


def batch_length_updates(graph: Graph) -> None:
    groups: dict[tuple[int, object], list[Node]] = defaultdict(list)
    for commit in graph.find_nodes(op="call_function", target=aten.copy_.default):
        length, update = commit.args[:2]
        is_slot = any(user.args[:1] in _WRITERS for user in length.users)
        if is_slot and not shape(length) and is_call(update, aten.add.Tensor):
            step = operand(update, 1)
            plain = update.args == (length, step) and type(step) is int and not update.kwargs
            if plain and len(update.users) == 1:
                groups[step, value(length).device].append(commit)
    for (step, _), commits in groups.items():
        if len(commits) > 1:
            _batch(graph, commits, step)


def _batch(graph: Graph, commits: list[Node], step: int) -> None:
    updates: list[Node] = [operand(commit, 1) for commit in commits]
    with graph.inserting_before(min(commits)):
        batched = graph.call_function(aten._foreach_add.Scalar, ([*map(operand, updates)], step))
        batched.meta["val"] = [value(update) for update in updates]
        for index, update in enumerate(updates):
            result = graph.call_function(operator.getitem, (batched, index))
            result.meta["val"] = value(update)
            update.replace_all_uses_with(result)
            graph.erase_node(update)
