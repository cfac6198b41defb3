"""One call of a decoder layer, and the attributes that the layer has at that time."""

from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from fusion_passes.vllm.known import is_ours

PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_DEPTH = 3
TOKENS = -1
"""In a shape: the number of tokens."""


class Declined(BaseException):
    """Why a layer stays as it is. No `except Exception` in a model can swallow it."""

    def __init__(self, reason: str, source: str = "") -> None:
        self.reason, self.source = reason, source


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
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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
        if len({StorageWeakRef(x.untyped_storage()) for x in self.tensors}) < len(self.tensors):
            raise Declined("two of its arguments share their memory")
        return repr((self._structure, others, self.layouts))

    def on(self, forward: Any, tensors: Any) -> Any:
        """Make the same call with other tensors."""
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return forward(*args, **kwargs)


class Attributes:
    """A trace has these baked in: those of the layer's modules, and of the objects in them."""

    def __init__(self, layer: nn.Module) -> None:
        spaces: dict[int, Any] = {}
        level: list[Any] = list(layer.modules())
        for _ in range(_DEPTH):
            found = {id(x): x for x in map(_contents, level) if x is not None}
            level = [y for key, x in found.items() if key not in spaces for y in _values(x)]
            spaces |= found
        self._kept = [(x, x.copy()) for x in spaces.values()]
        self._addresses = [(x, x.data_ptr()) for x in layer.parameters()]

    def include(self, x: Tensor) -> bool:
        return any(x is each for _, then in self._kept for each in _values(then))

    def have_changed(self) -> bool:
        has_moved = any(x.data_ptr() != address for x, address in self._addresses)
        return has_moved or not all(_is_same(now, then) for now, then in self._kept if now or then)

    def changed_name(self) -> str:
        for now, then in self._kept:
            for name in now if isinstance(now, dict) else ():
                if name not in then or not _is_same([now[name]], [then[name]]):
                    return str(name)
        return "an attribute"

    def restore(self) -> None:
        for now, then in self._kept:
            if not _is_same(now, then):
                now.clear()
                (now.update if isinstance(now, dict) else now.extend)(then)


def _contents(x: Any) -> Any:
    """The list or the dictionary in which `x` keeps what may change."""
    if isinstance(x, dict | list):
        return x
    is_opaque = isinstance(x, (*PLAIN, Tensor, type, ModuleType, FunctionType, MethodType))
    # PyTorch's ops fill in their attributes when they are first used.
    is_opaque |= type(x).__module__.startswith("torch.") and not isinstance(x, nn.Module)
    return None if is_opaque or is_ours(x) else getattr(x, "__dict__", None)


def _values(space: Any) -> Any:
    return space.values() if isinstance(space, dict) else space


def _is_same(now: Any, then: Any) -> bool:
    if isinstance(now, dict):
        return now.keys() == then.keys() and _is_same([now[key] for key in then], [*then.values()])
    pairs = zip(now, then, strict=False)
    return len(now) == len(then) and all(
        a is b or (isinstance(a, PLAIN) and type(a) is type(b) and a == b) for a, b in pairs
    )
