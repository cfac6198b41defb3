"""Triton kernels that have no twin. A trace keeps each launch as an opaque call."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree
from triton.runtime.jit import KernelInterface

_LIBRARY = torch.library.Library("fusion_tracing", "FRAGMENT")
_LIBRARY.define("launch(Tensor[] tensors, SymInt[] sizes) -> ()")
torch.library.register_fake("fusion_tracing::launch", lambda tensors, sizes: None, lib=_LIBRARY)


@dataclass(eq=False)
class Launch:
    """A kernel with its grid and its arguments, less the tensors and the symbolic sizes."""

    kernel: Any
    leaves: list[Any]
    """In place of each that is left out, its type."""
    structure: pytree.TreeSpec

    def __call__(self, tensors: list[torch.Tensor], sizes: list[int]) -> None:
        given: dict[Any, Any] = {torch.Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        leaves = [next(given[x]) if isinstance(x, type) and x in given else x for x in self.leaves]
        grid, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        self.kernel[grid](*args, **kwargs)

    def __repr__(self) -> str:
        return f"{id(self.kernel)}{self.leaves}{self.structure}"


def launch_of(node: Node) -> Launch | None:
    return node.meta.get("launch")


def _record(found: list[Launch], kernel: Any, grid: Any) -> Callable[..., None]:
    def launch(*args: Any, **kwargs: Any) -> None:
        named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        # A grid that needs what an autotuner chooses raises here, and so stops the trace.
        leaves, structure = pytree.tree_flatten(
            (grid(named) if callable(grid) else grid, args, kwargs)
        )
        leaves = [_settled(x) for x in leaves]
        kinds = torch.Tensor, torch.SymInt
        torch.ops.fusion_tracing.launch(*([x for x in leaves if isinstance(x, k)] for k in kinds))
        blanks = [next((k for k in kinds if isinstance(x, k)), x) for x in leaves]
        found.append(Launch(kernel, blanks, structure))

    return launch


def _settled(x: Any) -> Any:
    """A symbolic truth or float as a constant, behind a guard."""
    if isinstance(x, torch.SymBool):
        return bool(x)
    return float(x) if isinstance(x, torch.SymFloat) else x


@contextlib.contextmanager
def recorded() -> Iterator[list[Launch]]:
    found: list[Launch] = []
    with mock.patch.object(KernelInterface, "__getitem__", lambda *x: _record(found, *x)):
        yield found


def attach(graph: Graph, found: list[Launch]) -> None:
    nodes = graph.find_nodes(op="call_function", target=torch.ops.fusion_tracing.launch.default)
    for node, launch in zip(nodes, found, strict=True):
        node.meta["launch"] = launch
