"""Assertions on what a backend has fused, and on what its graphs compute."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusion_passes.compile.backend import Backend
from fusion_passes.testing.accuracy import assert_accurate

BackendT = TypeVar("BackendT", bound=Backend)


def as_float64(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def assert_counts(backend: Backend, **counts: int) -> None:
    """Exactly these sites were fused. The message has the reasons for the near misses."""
    expected = {name: count for name, count in counts.items() if count}
    assert dict(+backend.report.counts) == expected, f"expected {expected}, but {backend.report}"


def assert_same_results(
    function: Callable[..., Any], *inputs: Any, backend: BackendT, dynamic: bool = False
) -> BackendT:
    """Compile `function`, and hold its results and its inputs afterwards to the accuracy rule."""
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    wide = copy.deepcopy(function).double() if isinstance(function, torch.nn.Module) else function
    runs = []
    for run, arguments in ((compiled, inputs), (function, inputs), (wide, as_float64(inputs))):
        arguments = copy.deepcopy(arguments)
        with torch.no_grad():
            runs.append(tree_leaves((run(*arguments), arguments)))
    results = len(runs[0]) - len(tree_leaves(inputs))
    for index, (fused, unfused, exact) in enumerate(zip(*runs, strict=True)):
        if not isinstance(fused, Tensor):
            assert fused == unfused, f"{fused!r} is not {unfused!r}"
        elif index >= results and fused.double().allclose(unfused.double(), 0, 0, equal_nan=True):
            continue  # An input may hold infinities, as a mask does.
        elif fused.is_floating_point():
            assert_accurate(fused, unfused, exact)
        else:
            assert torch.equal(fused, unfused), "integer results differ"
    return backend
