"""Which layers need tracing, found by watching all of them run once. The others are left out."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fusion_passes.cli.hollow import SkipWork, tensors_in

Slot = int | str
"""An argument's position or keyword."""


@dataclass
class _Layer:
    ops: list[Any] = field(default_factory=list)
    ending: Any = None
    """The op that gives its result, which the next layer's first site may absorb."""
    needs: set[int] = field(default_factory=set)
    """The layers whose tensors it reads without being passed them, such as a shared cache."""
    passes_on: list[Slot | None] = field(default_factory=list)
    """For each result, the argument that can stand for it. Empty if the layer must run."""
    result_type: type = Tensor
    hands_out: bool = False
    """Whether a later layer reads a tensor that this one has made, and not just written to."""


class LayerWatch(SkipWork):
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self._modules, self._layers = layers, [_Layer() for _ in layers]
        self._outside, self._index = _Layer(), -1
        self._writers = WeakTensorKeyDictionary()
        """The layer and the op that have last written each tensor."""
        self._passed: list[Tensor] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, module in enumerate(self._modules):
                enter = functools.partial(self._enter, index)
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            with self:
                yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if result is NotImplemented:
            return result
        layer = self._layers[self._index] if self._index >= 0 else self._outside
        given, made = tensors_in((args, kwargs)), tensors_in(result)
        layer.ops.append((op, *((each.shape, each.dtype) for each in given + made)))
        for tensor in given:
            writer, by = self._writers.get(tensor, (-1, None))
            if writer not in (-1, self._index) and not any(tensor is x for x in self._passed):
                layer.needs.add(writer)
                self._layers[writer].hands_out |= by is None or not by._schema.is_mutable
        for tensor in made:
            behind = self._writers.get(given[0], (-1, None))[1] if op.is_view else op
            self._writers[tensor] = self._index, behind
        return result

    def _enter(self, index: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._index, self._passed = index, tensors_in((args, kwargs))

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        layer, self._index = self._layers[self._index], -1
        given: dict[Slot, Any] = {**dict(enumerate(args)), **kwargs}
        first, *others = result if type(result) in (tuple, list) and result else [result]
        self._passed = tensors_in(first)
        if not isinstance(first, Tensor):
            return
        layer.ending, layer.result_type = self._writers.get(first, (-1, None))[1], type(result)
        slot, x = next(((k, x) for k, x in given.items() if isinstance(x, Tensor)), (0, None))
        slots = [next((k for k, x in given.items() if x is each), None) for each in others]
        # A further result of that shape is a second stream, which the next layer needs.
        made = [each for each, k in zip(others, slots, strict=True) if k is None]
        has_stream = any(each.shape == first.shape for each in tensors_in(made))
        if x is not None and (x.shape, x.dtype) == (first.shape, first.dtype) and not has_stream:
            kept = [None if each is None else k for each, k in zip(others, slots, strict=True)]
            layer.passes_on = [slot, *kept]

    def leave_out_repeats(self) -> list[int]:
        """Make layers that repeat an earlier one pass their input on. For each, the one traced."""
        layers = self._layers
        before = [None, *(each.ending for each in layers)]
        kinds = [(tuple(x.ops), before[i], x.hands_out, i > 0) for i, x in enumerate(layers)]
        own = {*self._outside.needs, *(i for i, each in enumerate(layers) if not each.passes_on)}
        # One that later layers need runs anyway, so it stands for its kind.
        needed = {index for each in layers for index in each.needs}
        chosen: dict[Any, int] = {}
        for index in sorted(range(len(layers)), key=lambda i: i not in needed):
            chosen.setdefault(kinds[index], index)
        own = set().union(*map(self._with_needs, {*own, *chosen.values()}))
        kept, previous = set(own), -1
        # A traced layer, and what follows the last, must come after the op that it really follows.
        for index in [*sorted(own), len(layers)]:
            if before[previous + 1] != before[index]:
                kept |= self._with_needs(index - 1)
            previous = index
        for index, (module, layer) in enumerate(zip(self._modules, layers, strict=True)):
            if index not in kept:
                _leave_out(module, layer)
        return [index if index in own else chosen[kind] for index, kind in enumerate(kinds)]

    def _with_needs(self, index: int) -> set[int]:
        earlier = (each for each in self._layers[index].needs if each < index)
        return {index}.union(*map(self._with_needs, earlier))


def _leave_out(module: nn.Module, layer: _Layer) -> None:
    slots, pack = layer.passes_on, layer.result_type

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found = [args[each] if isinstance(each, int) else kwargs.get(each or "") for each in slots]
        return pack(found) if pack in (tuple, list) else found[0]

    own_class(module, __call__=forward)


def own_class(module: nn.Module, **members: Any) -> type:
    """Give it a subclass to itself, in which the model still finds all its attributes."""
    module.__class__ = kind = type(type(module).__name__, (type(module),), members)
    return kind
