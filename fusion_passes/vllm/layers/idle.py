"""Running a layer on random inputs, outside any step, so that it leaves no mark.

There is no metadata, as in vLLM's profiling run, and every slot is padding. Attention and its like
do not run: what they are given is noted, and they return random values.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import forward_context
from vllm.utils.torch_utils import LayerName

from fusion_passes.vllm.layers import breaks
from fusion_passes.vllm.layers.attributes import Attributes
from fusion_passes.vllm.layers.calls import Call, Declined, memory_of
from fusion_passes.vllm.layers.saving import Saved, small

_LARGEST_BUFFERS = 2**30
_EMPTY = "aten::empty", "aten::new_empty"


@dataclass
class Seen:
    """All that the rest of the model could see of one call."""

    given: list[Any] = field(default_factory=list)
    """What attention and its like were given to read, and the arguments afterwards."""
    lent: list[Any] = field(default_factory=list)
    """What they were given to write. NaN stands for what nothing had filled in."""
    results: list[Any] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)


class _Stateless(TorchDispatchMode):
    """Stands in for each op that names a layer with a cache, and for each marked function."""

    def __init__(self, layers: dict[str, Any], own: set[Any], generator: torch.Generator) -> None:
        super().__init__()
        self.layers, self.own, self.generator, self.seen = layers, own, generator, Seen()

    def randomise(self, x: Tensor) -> Tensor:
        drawn = torch.randn(x.shape, dtype=torch.float32, generator=self.generator, device="cpu")
        return x.copy_(drawn)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, op._schema.arguments
        if op.name().startswith(_EMPTY):
            made = op(*args, **kwargs)
            return made.fill_(math.nan) if _is_wide_float(made) else made
        if op.namespace in ("aten", "fusion_vllm") or not self._has_state(args, kwargs):
            return op(*args, **kwargs)
        results = self._results(op, args, kwargs) if op._schema.returns else None
        # An empty result is what a cache write returns. The rewritten layer has that in another op.
        if op._schema.is_mutable or not isinstance(results, Tensor) or results.numel():
            given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
            read = [given.get(x.name, x.default_value) for x in parameters if not x.is_write]
            self._note(op, read, [given.get(x.name) for x in parameters if x.is_write])
        return results

    def instead_of(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        self._note(function, [], (args, kwargs))

    def _has_state(self, *arguments: Any) -> bool:
        names = [x.value if isinstance(x, LayerName) else x for x in pytree.tree_leaves(arguments)]
        return any(hasattr(self.layers.get(x), "kv_cache") for x in names if isinstance(x, str))

    def _results(self, op: Any, *arguments: Any) -> Any:
        device = next(x.device for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor))

        def like(x: Tensor, device: Any) -> Tensor:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

        def drawn(x: Tensor) -> Tensor:
            x = like(x, device)
            return self.randomise(x) if x.is_floating_point() else x.zero_()

        args, kwargs = pytree.tree_map_only(Tensor, lambda x: like(x, "meta"), arguments)
        return pytree.tree_map_only(Tensor, drawn, op(*args, **kwargs))

    def _note(self, callee: Any, read: Any, written: Any) -> None:
        def noted(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return (x.data_ptr(), x.shape) if memory_of(x) in self.own else x.clone()

        self.seen.given += [callee, *map(noted, pytree.tree_leaves(read))]
        written = pytree.tree_leaves(written)
        tensors = [x for x in written if isinstance(x, Tensor)]
        self.seen.lent += [noted(x) for x in tensors if _is_wide_float(x)]
        for x in tensors:
            if x.is_floating_point() and memory_of(x) not in self.own:
                self.randomise(x)


def _is_wide_float(x: Tensor) -> bool:
    return x.is_floating_point() and x.itemsize > 1


class Idle:
    """For one call of one layer. `own` is what its trace takes, and `positions` bounds those."""

    def __init__(self, layer: nn.Module, call: Call, own: list[Any], positions: int) -> None:
        self.layer, self.call, self.positions = layer, call, positions
        own, held = [x for x in own if isinstance(x, Tensor)], Attributes(layer).tensors()
        self._memory = {memory_of(x) for x in (*own, *held) if x.layout is torch.strided}
        traced = [x for x in own if not isinstance(x, nn.Parameter) or small([x])]
        if sum(x.nbytes for x in traced) > _LARGEST_BUFFERS:
            raise Declined("its buffers are too large to be kept safe during a check")
        self._traced = set(map(memory_of, traced))
        self._saved = Saved([*traced, *small(held)])

    def run(self, forward: Callable[..., Any], seed: int, donated: Any = ()) -> Seen:
        """`forward` takes a list of tensors. It may leave anything in those that are `donated`."""
        generator, step = torch.Generator().manual_seed(seed), forward_context.get_forward_context()
        stand_in = _Stateless(step.no_compile_layers, self._memory, generator)
        tensors, seen = list(self._inputs(stand_in)), stand_in.seen
        seen.inputs += [x.clone() for x in tensors]
        idle = copy.copy(step)
        idle.attn_metadata = idle.is_padding = None
        # With slots, our cache write is compiled now, and not in the middle of the capture.
        idle.slot_mapping = pytree.tree_map_only(
            Tensor, lambda x: torch.full_like(x, -1), step.slot_mapping
        )
        with (
            self._restoring(seen),
            mock.patch.object(forward_context, "_forward_context", idle),
            breaks.diverted(self.layer, stand_in.instead_of),
            stand_in,
        ):
            seen.results += pytree.tree_leaves(forward(tensors))
        seen.given += [x for index, x in enumerate(tensors) if index not in donated]
        return seen

    def _inputs(self, stand_in: _Stateless) -> Iterator[Tensor]:
        """Integers other than the positions may index anything, so they stay as they are."""
        positions = next((x for x in self.call.tensors if x.dtype == torch.int64), None)
        for real, layout in zip(self.call.tensors, self.call.layouts, strict=True):
            x = layout.empty(self.call.tokens)
            if real is positions:
                drawn: dict[str, Any] = {"generator": stand_in.generator, "device": "cpu"}
                real = torch.randint(self.positions, x.shape, **drawn)
            yield stand_in.randomise(x) if x.is_floating_point() else x.copy_(real)

    @contextlib.contextmanager
    def _restoring(self, seen: Seen) -> Iterator[None]:
        try:
            yield
        finally:
            written = self._saved.restore()
        if any(memory_of(x) in self._traced for x in written):
            raise Declined("it writes to a buffer of its own, which a check would disturb")
        seen.given.append(list(map(id, written)))
