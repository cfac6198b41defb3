"""Running the passes without generating code."""

import contextlib
import copy
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from fusion_kernels.cards.card import HOPPER
from fusion_passes.compile.backend import POST_PASS, Backend
from fusion_passes.pipeline import Pipeline
from fusion_passes.report import Report


class _Stop(BaseException):
    """Leaves Inductor before code generation. It would wrap an `Exception` in its own error."""


class _StopAfter(CustomGraphPass):
    def __init__(self, inner: Callable[[Graph], None]) -> None:
        self.inner = inner
        self.root: GraphModule | None = None

    def __call__(self, graph: Graph) -> None:
        self.inner(graph)
        if graph.owning_module is self.root:  # The branches of a `cond` come first.
            raise _Stop

    def uuid(self) -> None:
        return None


def without_code(
    module: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    post_pass: Callable[[Graph], None],
    instead: Callable[[], Any],
) -> Any:
    """Compile as far as `post_pass`. `instead` then gives what stands for Inductor's code."""
    stop = _StopAfter(post_pass)

    def inner(graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
        stop.root = graph
        try:
            return compile_fx_inner(graph, *args, **kwargs)
        except _Stop:
            return instead()

    patches = {**patches, POST_PASS: stop, "fx_graph_cache": False}
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx(module, inputs, inner, patches)


def _leave() -> None:
    raise _Stop


def copy_of(graph: Graph) -> GraphModule:
    """A module that runs `graph` as it is now."""
    twin = Graph()
    twin.output(twin.graph_copy(graph, {}))
    return GraphModule(graph.owning_module or {}, twin)


def passes_only(
    module: GraphModule,
    inputs: Sequence[Any],
    patches: dict[str, Any],
    post_pass: Callable[[Graph], None],
) -> None:
    with contextlib.suppress(_Stop):
        without_code(module, inputs, patches, post_pass, _leave)


class DryRunBackend(Backend):
    """Fills in `report`, and runs each graph as it was traced."""

    def compile(self, module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        if POST_PASS in patches:
            passes_only(copy.deepcopy(module), inputs, patches, patches[POST_PASS])
        return module.forward


def compile_afresh(
    model: Callable[..., Any], backend: Any, dynamic: bool | None = False
) -> Callable[..., Any]:
    """Dynamo keeps what it compiled on the code object, and gives up on one that has too much."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    fresh = types.FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    return torch.compile(fresh, backend=backend, dynamic=dynamic)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report what a Hopper GPU would get for `model(*args, **kwargs)`, on any machine.

    The model runs once, uncompiled, on copies of the arguments: a cache passed in stays as it is.
    """
    backend = DryRunBackend(Pipeline(card=HOPPER))
    with torch.no_grad():
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        clones = {id(leaf): leaf.clone() for leaf in leaves if isinstance(leaf, torch.Tensor)}
        args, kwargs = copy.deepcopy((args, kwargs), clones)
        compile_afresh(model, backend)(*args, **kwargs)
    return backend.report
