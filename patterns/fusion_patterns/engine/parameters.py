"""Which inputs of a graph are parameters.

A kernel under dependent launch may read only those before its wait. Any other input, a buffer too,
may be a result or a cache that a kernel of the previous graph is still writing.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd.descriptors import ParamAOTInput, PlainAOTInput
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.fx import Graph, Node
from torch.nn import Parameter

from fusion_patterns.graph.layout import storage_of
from fusion_patterns.graph.nodes import is_tensor, value

_declared: ContextVar[tuple[int, ...]] = ContextVar("parameter_positions", default=())


@contextlib.contextmanager
def declare_inputs(inputs: Sequence[Any]) -> Iterator[None]:
    """For a host that compiles a graph on stand-ins for `inputs`, which hide the parameters."""
    token = _declared.set(tuple(i for i, each in enumerate(inputs) if isinstance(each, Parameter)))
    try:
        yield
    finally:
        _declared.reset(token)


def parameter_inputs(graph: Graph) -> set[Node]:
    """A graph has no mark for them, but their memory is that of the fake parameters."""
    context = TracingContext.try_get()
    fakes = context.fake_mode.fake_tensor_converter.tensor_memo.values() if context else ()  # type: ignore[union-attr]
    memory = {
        storage_of(plain)
        for fake in list(fakes)
        if isinstance(fake, Parameter)
        for plain in get_plain_tensors(fake, out=[])
        if isinstance(plain, Tensor)
    }
    return {
        node
        for node in graph.find_nodes(op="placeholder")
        if is_tensor(node) and (storage_of(value(node)) in memory or _is_described_as_one(node))
    }


def _is_described_as_one(node: Node) -> bool:
    origin = node.meta.get("desc")
    while hasattr(origin, "attr"):  # A part of a tensor subclass.
        origin = origin.base  # type: ignore[union-attr]
    is_declared = isinstance(origin, PlainAOTInput) and origin.idx in _declared.get()
    return is_declared or isinstance(origin, ParamAOTInput)


def parameters_key() -> Any:
    """For the compile cache, whose own key does not tell a parameter from another tensor."""
    context = TracingContext.try_get()
    tracked = context.tensor_to_context.items() if context else ()
    sources = [
        getattr(known, "tensor_source", None) for x, known in tracked if isinstance(x, Parameter)
    ]
    return sorted(source.name for source in sources if source), _declared.get()
