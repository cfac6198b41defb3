"""What a trace keeps as an opaque call: a Triton kernel without a twin, or a marked function."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree
from triton.runtime.jit import KernelInterface

from fusion_passes.vllm.layers import breaks, streams

_LIBRARY = torch.library.Library("fusion_tracing", "FRAGMENT")
_LIBRARY.define("launch(Tensor[] tensors, SymInt[] sizes, int index) -> ()")
torch.library.register_fake("fusion_tracing::launch", lambda *args: None, lib=_LIBRARY)
LAUNCH = torch.ops.fusion_tracing.launch.default
"""Its `index` is into the layer's own list. Layers of one kind do not share their launches."""
_LEFT_OUT = torch.Tensor, torch.SymInt


@dataclass(eq=False)
class Launch:
    """A call with its arguments, less the tensors and the symbolic sizes."""

    callee: Any
    leaves: list[Any]
    """In place of each that is left out, its type."""
    structure: pytree.TreeSpec

    def __call__(self, tensors: list[torch.Tensor], sizes: list[int]) -> None:
        given: dict[Any, Any] = {torch.Tensor: iter(tensors), torch.SymInt: iter(sizes)}
        leaves = [next(given[x]) if isinstance(x, type) and x in given else x for x in self.leaves]
        grid, args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        (self.callee if grid is None else self.callee[grid])(*args, **kwargs)

    def __repr__(self) -> str:
        leaves = [x if isinstance(x, int | float | type) else type(x) for x in self.leaves]
        return f"{id(self.callee)}{leaves}{self.structure}"


def _record(found: list[Launch], grid: Any, callee: Any, /, *args: Any, **kwargs: Any) -> None:
    if callable(grid):  # One that needs what an autotuner chooses raises, and so stops the trace.
        grid = grid(dict(zip(callee.arg_names, args, strict=False)) | kwargs)
    leaves, structure = pytree.tree_flatten((grid, args, kwargs))
    leaves = [_settled(x) for x in leaves]
    LAUNCH(*([x for x in leaves if isinstance(x, kind)] for kind in _LEFT_OUT), len(found))
    blanks = [next((kind for kind in _LEFT_OUT if isinstance(x, kind)), x) for x in leaves]
    found.append(Launch(callee, blanks, structure))


def _settled(x: Any) -> Any:
    """A symbolic truth or float as a constant, behind a guard."""
    if x is streams.TRIPWIRE:
        streams.decline()
    if isinstance(x, torch.SymBool):
        return bool(x)
    return float(x) if isinstance(x, torch.SymFloat) else x


@contextlib.contextmanager
def recorded(layer: nn.Module) -> Iterator[list[Launch]]:
    found: list[Launch] = []

    def on_grid(kernel: Any, grid: Any) -> Callable[..., None]:
        return functools.partial(_record, found, grid, kernel)

    with (
        mock.patch.object(KernelInterface, "__getitem__", on_grid),
        breaks.diverted(layer, functools.partial(_record, found, None)),
    ):
        yield found
