"""Comparing a rewritten layer with the original on random inputs, outside any step.

There is no metadata and there are no slots, as in vLLM's profiling run, so no cache is written.
Attention and its like do not run: what they are given is compared, and they return random values.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from vllm import forward_context

from fusion_passes.vllm.layers.calls import Call, Declined

_DRAWS = 8
"""A near tie in a router changes a whole row. A row is wrong if it differs in every draw."""
_TOLERANCE = 0.02
_POSITIONS = 1, 16
_LARGEST_BUFFER = 2**30


def _randomise(x: Tensor, generator: torch.Generator) -> Tensor:
    drawn: dict[str, Any] = {"generator": generator, "device": "cpu"}
    if x.is_floating_point():
        return x.copy_(torch.randn(x.shape, dtype=torch.float32, **drawn))
    return x.copy_(torch.randint(*_POSITIONS, x.shape, **drawn))


class _Stateless(TorchDispatchMode):
    """Stands in for each op that names a layer with a cache and writes into an argument."""

    def __init__(self, layers: dict[str, Any], generator: torch.Generator) -> None:
        super().__init__()
        self.layers, self.generator, self.seen = layers, generator, list[Any]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, op._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        name = getattr(given.get("layer_name"), "value", given.get("layer_name"))
        has_state = hasattr(self.layers.get(name), "kv_cache")
        if not has_state or not op._schema.is_mutable or op._schema.returns:
            return op(*args, **kwargs)
        self.seen.append((op.name(), name))
        for parameter in parameters:
            if isinstance(x := given.get(parameter.name), Tensor) and x.numel():
                if not parameter.is_write:
                    self.seen.append(x.clone())
                elif x.is_floating_point():
                    _randomise(x, self.generator)
        return None


def _observe(forward: Callable[..., Any], call: Call, donated: set[int], seed: int) -> list[Any]:
    """All that the rest of the model could see of one call."""
    generator, step = torch.Generator().manual_seed(seed), forward_context.get_forward_context()
    tensors = [_randomise(layout.empty(call.tokens), generator) for layout in call.layouts]
    idle = copy.copy(step)
    idle.attn_metadata, idle.slot_mapping, idle.is_padding = None, {}, None
    with (
        mock.patch.object(forward_context, "_forward_context", idle),
        _Stateless(step.no_compile_layers, generator) as stand_in,
    ):
        results = forward(tensors)
    kept = [x for index, x in enumerate(tensors) if index not in donated]
    return [*stand_in.seen, *pytree.tree_leaves(results), *kept]


def _original(layer: nn.Module, call: Call) -> Callable[..., Any]:
    return functools.partial(call.on, type(layer).forward.__get__(layer))


def run_idle(layer: nn.Module, call: Call) -> None:
    _observe(_original(layer, call), call, set(), 0)


def _agreeing_rows(found: list[Any], expected: list[Any], tokens: int) -> Tensor:
    def form(x: Any) -> Any:
        return (x.shape, x.dtype) if isinstance(x, Tensor) else x

    agree = torch.full((tokens,), list(map(form, found)) == list(map(form, expected)), device="cpu")
    for ours, theirs in zip(found, expected, strict=False):
        if agree.any() and isinstance(theirs, Tensor) and theirs.numel():
            rows = tokens if theirs.shape[:1] == (tokens,) else 1
            ours, theirs = (x.float().reshape(rows, -1) for x in (ours, theirs))
            agree &= ((ours - theirs).norm(dim=1) <= _TOLERANCE * theirs.norm(dim=1)).cpu()
    return agree


def check(
    layer: nn.Module, call: Call, own: list[Any], donated: set[int], rewritten: Callable[..., Any]
) -> None:
    """Raises `Declined` unless `rewritten`, a function of the call's tensors, does as the layer."""
    buffers = [x for x in own if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)]
    if sum(x.nbytes for x in buffers) > _LARGEST_BUFFER:
        raise Declined("its buffers are too large to be kept safe during a check")
    saved = [(x, x.clone()) for x in buffers]

    def observe(forward: Callable[..., Any], seed: int) -> list[Any]:
        try:
            return _observe(forward, call, donated, seed)
        finally:
            if written := [(x, was) for x, was in saved if not _is_intact(x, was)]:
                for x, was in written:
                    x.copy_(was)
                raise Declined("it writes to a buffer of its own, which a check would disturb")

    has_agreed = torch.zeros(call.tokens, dtype=torch.bool, device="cpu")
    for seed in range(_DRAWS):
        expected = observe(_original(layer, call), seed)
        has_agreed |= _agreeing_rows(observe(rewritten, seed), expected, call.tokens)
        if has_agreed.all():
            return
    raise Declined("on random inputs, its rewritten graph does not give what it gives")


def _is_intact(x: Tensor, was: Tensor) -> bool:
    """Bit for bit, since a buffer may hold NaN."""
    return torch.equal(*(each.contiguous().view(-1).view(torch.uint8) for each in (x, was)))
