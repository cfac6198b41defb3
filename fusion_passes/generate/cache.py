"""The loop's own cache. It is filled from the call's cache, which gets the new entries at the end.

A layer with a sliding window keeps all its entries here, and its mask hides the old ones. So a step
past the end overwrites nothing, and the step has no branch on the length.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers import cache_utils as stock

from fusion_kernels.runtime.launch import cdiv, next_power_of_2
from fusion_passes.generate.refusal import require

_FEWEST_SLOTS, _LARGEST_GROWTH = 512, 4096
_ATTENDING = (
    stock.DynamicLayer,
    stock.DynamicSlidingWindowLayer,
    stock.StaticLayer,
    stock.StaticSlidingWindowLayer,
    stock.LinearAttentionAndFullAttentionLayer,
    stock.LinearAttentionAndSlidingWindowAttentionLayer,
    stock.LinearAttentionAndStaticFullAttentionLayer,
    stock.LinearAttentionAndStaticSlidingWindowAttentionLayer,
)
_STATELESS = getattr(stock, "DummyLayer", None)


def slots_for(length: int) -> int:
    if length <= _LARGEST_GROWTH:
        return max(next_power_of_2(length), _FEWEST_SLOTS)
    return cdiv(length, _LARGEST_GROWTH) * _LARGEST_GROWTH


def with_any_length(tensor: Tensor, axis: int) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def check_cache(cache: Any) -> None:
    require(type(cache) in (DynamicCache, StaticCache), f"the cache is a {type(cache).__name__}")
    require(not cache.offloading, "the cache is offloaded")
    for layer in cache.layers:
        is_known = type(layer) in (*_ATTENDING, stock.LinearAttentionLayer, _STATELESS)
        require(is_known, f"the cache has a {type(layer).__name__}")
        require(not getattr(layer, "record_past", False), "the cache records its past")


def cached_length(cache: Any, config: Any, new_tokens: int) -> int:
    """The entries of each attention layer after the prefill, or 0 if there is no such layer."""
    layers = {i: layer for i, layer in enumerate(cache.layers) if _attends(layer)}
    for layer in layers.values():
        is_filled = layer.is_initialized and layer.keys.dim() == layer.values.dim() == 4
        require(is_filled, "the prefill leaves a layer of the cache without keys and values")
    lengths = {int(_length(layer)) for layer in layers.values()} or {0}
    require(len(lengths) == 1, "the layers of the cache have different lengths")
    (length,) = lengths
    limits = {i: _limit(layer) for i, layer in layers.items()}
    if short := [i for i, limit in limits.items() if 0 <= limit < length + new_tokens]:
        usual = DynamicCache(config=config).layers
        is_window = all(i < len(usual) and _limit(usual[i]) == limits[i] for i in short)
        require(is_window, "the cache is too short, or its window is not the model's")
    return length


def layout_of(cache: Any) -> list[Any]:
    """Equal for two caches if one `LoopCache` can stand for both."""

    def describe(layer: Any) -> Any:
        entries = (layer.keys, layer.values) if _attends(layer) else ()
        return (
            [(x.shape[:2], x.shape[3], x.dtype) for x in entries],
            [(x.shape, x.dtype) for x in _states(layer)],
            getattr(layer, "is_sliding", False),
            dict(getattr(layer, "has_previous_state", {})),
        )

    return [describe(layer) for layer in cache.layers]


def _attends(layer: Any) -> bool:
    return isinstance(layer, stock.CacheLayerMixin)


def _attention_class(layer: Any) -> Any:
    """A layer of both kinds inherits the recurrent kind's answers first."""
    return next(each for each in type(layer).__mro__ if each in _ATTENDING[:4])


def _length(layer: Any) -> Any:
    return _attention_class(layer).get_seq_length(layer)


def _limit(layer: Any) -> int:
    return _attention_class(layer).get_max_length(layer) if _attends(layer) else -1


def _states(layer: Any) -> list[Tensor]:
    """What each step of a recurrent layer overwrites."""
    if not isinstance(layer, stock.LinearAttentionLayer):
        return []
    counter = getattr(layer, "cumulative_length_linear", None)
    found = (*layer.conv_states.values(), *layer.recurrent_states.values(), counter)
    return [each for each in found if each is not None]


class _Slots(stock.StaticLayer):
    """Its size is read from its tensors, where Dynamo can keep it symbolic."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class _StatesAndSlots(stock.LinearAttentionLayer, _Slots):
    get_seq_length = _Slots.get_seq_length
    get_max_length = _Slots.get_max_length


def _twin(layer: Any, device: torch.device) -> Any:
    """A layer of the loop's cache, with no slots yet."""

    def blank(state: Tensor | None) -> Tensor | None:
        return state if state is None else state.new_zeros(state.shape, device=device)

    is_recurrent = isinstance(layer, stock.LinearAttentionLayer)
    if _attends(layer):
        twin: Any = object.__new__(_StatesAndSlots if is_recurrent else _Slots)
        vars(twin).update(vars(layer), is_sliding=layer.is_sliding, device=device)
        twin.keys, twin.values = blank(layer.keys[:, :, :0]), blank(layer.values[:, :, :0])
        twin.cumulative_length = torch.zeros((), dtype=torch.int64, device=device)
    else:
        twin = copy.copy(layer)
    if is_recurrent:
        vars(twin).update({name: dict(x) for name, x in vars(twin).items() if type(x) is dict})
        for states in (twin.conv_states, twin.recurrent_states):
            states.update({index: blank(state) for index, state in states.items()})
        if hasattr(twin, "cumulative_length_linear"):
            twin.cumulative_length_linear = blank(twin.cumulative_length_linear)
    return twin


class LoopCache(StaticCache):
    def __init__(self, like: Any, device: torch.device) -> None:
        stock.Cache.__init__(self, layers=[_twin(layer, device) for layer in like.layers])

    def states(self) -> list[Tensor]:
        return [state for layer in self.layers for state in _states(layer)]

    def entries(self) -> list[Tensor]:
        return [x for each in self.layers if _attends(each) for x in (each.keys, each.values)]

    def lengths(self) -> list[Tensor]:
        return [layer.cumulative_length for layer in self.layers if _attends(layer)]

    def resize(self, slots: int) -> None:
        for layer in filter(_attends, self.layers):
            layer.keys, layer.values = (
                with_any_length(torch.nn.functional.pad(x, (0, 0, 0, slots - x.shape[2])), 2)
                for x in (layer.keys, layer.values)
            )

    def load(self, cache: Any, length: int) -> None:
        if lengths := self.lengths():
            # A mask does not hide a NaN that an earlier call has left in a slot.
            torch._foreach_zero_([*self.entries(), *lengths])
            torch._foreach_add_(lengths, length)
        for ours, theirs in zip(self.layers, cache.layers, strict=True):
            if _attends(ours):
                held = min(theirs.keys.shape[2], length)
                ours.keys[:, :, length - held : length] = theirs.keys[:, :, :held]
                ours.values[:, :, length - held : length] = theirs.values[:, :, :held]
            for state, given in zip(_states(ours), _states(theirs), strict=True):
                state.copy_(given)

    def store(self, cache: Any, start: int, end: int, states: list[Tensor]) -> None:
        """Append the entries from `start` to `end` to `cache`, and give it `states`."""
        for ours, theirs in zip(self.layers, cache.layers, strict=True):
            if _attends(ours):
                theirs.update(ours.keys[:, :, start:end], ours.values[:, :, start:end])
        old = [state for layer in cache.layers for state in _states(layer)]
        for state, new in zip(old, states, strict=True):
            state.copy_(new)
