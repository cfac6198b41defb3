"""One call of a decoder layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
TOKENS = -1
"""In a shape: the number of tokens."""


class Declined(BaseException):
    """Why a layer stays as it is. No `except Exception` in a model can swallow it."""

    def __init__(self, reason: str, source: str = "") -> None:
        self.reason, self.source = reason, source


def memory_of(x: Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    """`None` if it is contiguous."""
    dtype: torch.dtype
    device: torch.device

    def empty(self, tokens: Any) -> Tensor:
        shape = [tokens if size == TOKENS else size for size in self.shape]
        if self.strides is None:
            return torch.empty(shape, dtype=self.dtype, device=self.device)
        return torch.empty_strided(shape, self.strides, dtype=self.dtype, device=self.device)


class Call:
    def __init__(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.method = method
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))
        self.tensors = [x for x in self._leaves if isinstance(x, Tensor)]
        # The positions have the tokens last, and the activations first.
        sizes = [x.shape[-1] for x in self.tensors if x.dim() and x.dtype == torch.int64]
        sizes += [x.shape[0] for x in self.tensors if x.dim()]
        self.tokens = sizes[0] if sizes else 0
        self.layouts = [self._layout(x) for x in self.tensors]

    def _layout(self, x: Tensor) -> Layout:
        shape = [TOKENS if size == self.tokens > 1 else size for size in x.shape]
        return Layout(tuple(shape), None if x.is_contiguous() else x.stride(), x.dtype, x.device)

    def signature(self) -> str:
        """What a trace depends on, besides the number of tokens and the layer."""
        others = [Tensor if isinstance(x, Tensor) else x for x in self._leaves]
        if strange := [x for x in others if x is not Tensor and not isinstance(x, PLAIN)]:
            raise Declined(f"it takes a {type(strange[0]).__name__}, which a trace cannot follow")
        if len(set(map(memory_of, self.tensors))) < len(self.tensors):
            raise Declined("two of its arguments share their memory")
        return repr((self.method, self._structure, others, self.layouts))

    def of(self, layer: nn.Module) -> Callable[[Any], Any]:
        """The same call of the layer's own code, as a function of a list of other tensors."""

        def forward(tensors: Any) -> Any:
            given = iter(tensors)
            leaves = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
            args, kwargs = pytree.tree_unflatten(leaves, self._structure)
            return getattr(type(layer), self.method)(layer, *args, **kwargs)

        return forward
