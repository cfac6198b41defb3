"""A model that can be traced at its real size, without the memory or the time that it needs.

Meta tensors will not do: Inductor's matcher skips them, and models read values between graphs.
"""

import math
import mmap
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fusion_patterns.graph.nodes import aten

PRODUCTS: tuple[Any, ...] = (
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.linear,
    aten.convolution,
)
PRODUCTS += (aten._grouped_mm, aten._scaled_mm, aten._scaled_mm_v2, aten._int_mm)
_LARGE = 2**18


def hollow(model: nn.Module) -> nn.Module:
    """Move a model from the meta device to the CPU. Its weights are zeros that take no memory."""
    moved: dict[int, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None and weight.is_meta:
                if id(weight) not in moved:
                    moved[id(weight)] = nn.Parameter(unbacked(weight), requires_grad=False)
                module._parameters[name] = moved[id(weight)]
        for holder in (module._buffers, vars(module)):
            others = {k: v for k, v in holder.items() if isinstance(v, Tensor) and v.is_meta}
            holder.update({k: unbacked(v) for k, v in others.items()})
    return model


def unbacked(like: Tensor) -> Tensor:
    """Zeros in the layout of `like`. The pages of a large one are only mapped."""
    size = like.untyped_storage().nbytes()
    if size < _LARGE:
        return torch.zeros_like(like, device="cpu")
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())


def as_on_cuda() -> Any:
    """For the code of a model or a library, which may ask where its tensors are."""
    return mock.patch.object(Tensor, "is_cuda", True, create=True)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class SkipWork(TorchDispatchMode):
    """Matrix products, and ops with a large result, give zeros without reading their operands."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[str, Any] = {}
        """On the meta device, by the call. Most calls come again in the next layer."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        if any(type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in given):
            return NotImplemented  # A tensor subclass comes back with the ops that it runs.
        is_product = op.overloadpacket in PRODUCTS
        # No broadcast is larger than the product of its operands' sizes.
        may_be_large = not given or math.prod(each.numel() for each in given) >= _LARGE
        if op.is_view or not (is_product or may_be_large) or any(each.is_meta for each in given):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            is_in_place = op.overloadpacket.__name__.endswith("_") and args[0] is given[0]
            return args[0] if is_in_place and args[0].numel() >= _LARGE else op(*args, **kwargs)
        result = self._on_meta(op, args, kwargs)
        if is_product or any(each.numel() >= _LARGE for each in tensors_in(result)):
            return tree_map_only(Tensor, unbacked, result)
        return op(*args, **kwargs)

    def _on_meta(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if any(each.name == "device" for each in op._schema.arguments):
            kwargs = {**kwargs, "device": "meta"}
        key = repr((op, tree_map_only(Tensor, _layout, (args, kwargs))))
        if key not in self._results:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
            try:
                self._results[key] = op(*args, **kwargs)
            except (NotImplementedError, RuntimeError):  # It reads values, or fails when it runs.
                if op.overloadpacket in PRODUCTS:
                    raise
                self._results[key] = None
        return self._results[key]


def _layout(x: Tensor) -> Any:
    return x.shape, x.stride(), x.dtype
