"""Comparing a rewritten layer with the original on random inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusion_passes.vllm.layers.calls import Declined
from fusion_passes.vllm.layers.idle import Idle, Seen

_DRAWS = 8
"""A near tie in a router changes a whole row. A row is wrong if it differs in every draw."""
_TOLERANCE = 0.02


def _rows(x: Tensor, tokens: int) -> Tensor:
    """In float64, where the squares of small values do not vanish."""
    return x.cpu().double().reshape(tokens if x.shape[:1] == (tokens,) else 1, -1)


def _agree(ours: Tensor, theirs: Tensor, tokens: int, has_gaps: bool = False) -> Tensor:
    ours, theirs = _rows(ours, tokens), _rows(theirs, tokens)
    if has_gaps:
        ours, theirs = (x.masked_fill(theirs.isnan(), 0) for x in (ours, theirs))
    size = theirs.norm(dim=1)
    return ((ours - theirs).norm(dim=1) <= _TOLERANCE * size) & size.isfinite()


def _form(x: Any) -> Any:
    return (x.shape, x.dtype) if isinstance(x, Tensor) else x


def _agreeing_rows(found: Seen, expected: Seen, tokens: int) -> Tensor:
    agree = torch.ones(tokens, dtype=torch.bool, device="cpu")
    for part, has_gaps in (("given", False), ("lent", True), ("results", True)):
        ours, theirs = getattr(found, part), getattr(expected, part)
        if list(map(_form, ours)) != list(map(_form, theirs)):
            return agree & False
        for x, y in zip(ours, theirs, strict=True):
            if isinstance(y, Tensor) and y.numel():
                agree &= _agree(x, y, tokens, has_gaps)
    return agree


def _telling_rows(expected: Seen, tokens: int) -> Tensor:
    """Those in which a mistake would show: no result is blank, and one is not just an input."""
    is_filled = torch.ones(tokens, dtype=torch.bool, device="cpu")
    is_new = ~is_filled
    for x in expected.results:
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            is_filled &= _rows(x, tokens).nan_to_num().any(dim=1)
            alike = [_agree(x, y, tokens) for y in expected.inputs if y.shape == x.shape]
            is_new |= ~torch.stack(alike).any(dim=0) if alike else True
    return is_filled & is_new


def check(idle: Idle, donated: set[int], rewritten: Callable[..., Any]) -> None:
    """Raises `Declined` unless `rewritten`, a function of the call's tensors, does as the layer."""
    tokens, original = idle.call.tokens, idle.call.of(idle.layer)
    has_agreed = torch.zeros(tokens, dtype=torch.bool, device="cpu")
    was_telling = has_agreed.clone()
    for seed in range(_DRAWS):
        expected = idle.run(original, seed, donated)
        was_telling |= (is_telling := _telling_rows(expected, tokens))
        found = idle.run(rewritten, seed, donated)
        has_agreed |= is_telling & _agreeing_rows(found, expected, tokens)
        if has_agreed.all():
            return
    if not was_telling.all():
        raise Declined("it cannot be checked, since it gives zeros, NaN or its own inputs")
    raise Declined("on random inputs, its rewritten graph does not give what it gives")
