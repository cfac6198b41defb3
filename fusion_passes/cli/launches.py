"""An estimate of the kernels that a graph launches on a GPU, made without generating code."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch._ops import OpOverload
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_map_only

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import Op
from fusion_passes.cli.hollow import PRODUCTS, tensors_in
from fusion_patterns.graph.layout import is_view
from fusion_patterns.graph.nodes import aten, is_call, value

GENERATED = "Inductor's code"
_STORES = (aten.index_put, aten.index_put_, aten.scatter, aten.slice_scatter, aten.index_copy)
_REDUCTIONS = (aten.mean, aten.sum, aten.amax, aten.amin, aten.max, aten.var_mean, aten.cumsum)
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted)
_LIBRARY_CALLS = (*PRODUCTS, aten.topk, aten.sort, aten.histc)


@dataclass
class Launch:
    node: Node
    """For generated code, the kernel's last op."""
    what: str
    count: int = 1
    is_ours: bool = False
    elementwise: Sequence[Node] = ()
    """The ops of a generated kernel that has no reduction."""


def launches(graph: Graph, card: Card, tokens: int) -> Iterator[Launch]:
    """A library call is one launch. So are generated ops that touch, with no call between them."""
    depths: dict[Node, int] = {}
    sources: dict[Node, list[Node]] = {}
    kernels: dict[Node, list[Node]] = {}
    stored: set[Node] = set()
    for node in graph.nodes:
        inputs = [each for given in node.all_input_nodes for each in sources[given]]
        if node.op == "output" or is_call(node, aten.copy_.default):
            stored.update(inputs)
        if node.op != "call_function" or _is_free(node):
            sources[node] = inputs
            continue
        sources[node], is_generated = [node], _is_generated(node)
        depths[node] = max(
            (depths[x] + (x not in kernels or _packet(x) in _STORES) for x in inputs), default=0
        )
        if not is_generated:
            stored.update(inputs)
            yield _call(node, card, tokens)
            continue
        joined = {id(kernels[x]): kernels[x] for x in inputs if depths[x] == depths[node]}
        members = [*(each for kernel in joined.values() for each in kernel), node]
        kernels.update(dict.fromkeys(members, members))
    # Elementwise work that only other generated code reads is repeated inside that code.
    for node, members in kernels.items():
        if node is not members[-1]:
            continue
        if any(_packet(x) in _REDUCTIONS for x in members):
            yield Launch(node, GENERATED)
        elif any(x in stored or _packet(x) in _STORES for x in members):
            yield Launch(node, GENERATED, elementwise=members)


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_free(node: Node) -> bool:
    """Inductor writes a mutated input in place, so the copy back costs nothing."""
    is_alias = is_view(node) or is_call(node, operator.getitem, aten.copy_.default)
    return is_alias or _packet(node) in _ALLOCATIONS or not tensors_in(value(node))


def _is_generated(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or node.target.namespace not in ("aten", "prims"):
        return False
    return _packet(node) not in _LIBRARY_CALLS and node.target not in lowering.fallbacks


def _call(node: Node, card: Card, tokens: int) -> Launch:
    is_wrapped = bool(node.args) and isinstance(node.args[0], OpOverload)
    op: Any = node.args[0] if is_wrapped else node.target
    name = getattr(op, "overloadpacket", op).__name__.strip("_")
    if "scaled_dot_product" in name:  # It is named after the CPU's kernel here.
        name = "scaled_dot_product_attention"
    elif name.startswith("triton_kernel_wrapper"):
        name = "a Triton kernel of the model's"
    kind = next((each for each in _kinds(Op) if vars(each).get("overload") is op), None)
    if getattr(op, "namespace", None) == "fusion_vllm":
        return Launch(node, name, is_ours=True)
    if kind is None or is_wrapped:  # Those that write to a cache are one kernel each.
        return Launch(node, name, is_ours=kind is not None)
    given = map_arg((node.args, node.kwargs), value)
    args, kwargs = tree_map_only(Tensor, lambda x: _on_meta(x, tokens), given)
    call = kind.bind(*args, **kwargs)
    plan = _CountingPlan([tensor for _, tensor in call.tensors()], card, pdl=False)
    call.launch(plan)
    return Launch(node, name, plan.launches, is_ours=True)


def _kinds(base: Any) -> Iterator[type[Op]]:
    for each in base.__subclasses__():
        yield each
        yield from _kinds(each)


def sizes_at(sizes: Sequence[Any], tokens: int) -> list[int]:
    """A graph's only symbols are counts of tokens."""
    terms = (each.node.expr if isinstance(each, torch.SymInt) else each for each in sizes)
    return [
        x if isinstance(x, int) else int(x.subs(dict.fromkeys(x.free_symbols, tokens)))
        for x in terms
    ]


def _on_meta(x: Tensor, tokens: int) -> Tensor:
    layout = sizes_at(x.shape, tokens), sizes_at(x.stride(), tokens)
    return torch.empty_strided(*layout, dtype=x.dtype, device="meta")


class _CountingPlan(Plan):
    launches = 0

    def kernel(self, kernel: Any, programs: int, overlap: bool = True, /, **arguments: Any) -> None:
        self.launches += programs > 0

    def call(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        result = super().call(function, *tensors)
        self.launches += not result._is_view()
        return result
