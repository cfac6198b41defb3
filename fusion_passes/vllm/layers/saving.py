"""Copies of the tensors that may hold a layer's state, to undo what a trace or a check writes."""

from collections.abc import Iterable

import torch
from torch import Tensor

_SMALL = 2**20
"""Up to so many bytes, even a parameter or a tensor that no op is given may be state."""


def small(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.layout is torch.strided and x.nbytes <= _SMALL]


class Saved:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        kept = {id(x): x for x in tensors if x.numel() and not x.is_meta}
        self._copies = [(x, x.detach().clone()) for x in kept.values()]

    def restore(self) -> list[Tensor]:
        """Returns those that had changed."""
        written = [(x, was) for x, was in self._copies if not torch.equal(_bytes(x), _bytes(was))]
        with torch.inference_mode():
            for x, was in written:
                x.copy_(was)
        return [x for x, _ in written]


def _bytes(x: Tensor) -> Tensor:
    """A buffer may hold NaN."""
    return x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
