"""A model that can be traced at its real size, without the memory or the time that it needs.

Meta tensors will not do: Inductor's matcher skips them, and models read values between graphs.
"""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fusion_passes.compile.dry_run import DryRunBackend
from fusion_patterns.graph.nodes import aten

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten._grouped_mm, aten.linear)


def hollow(model: nn.Module) -> nn.Module:
    """Move a model from the meta device to the CPU. Its weights are zeros that take no memory."""
    moved: dict[int, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                if id(weight) not in moved:
                    moved[id(weight)] = nn.Parameter(_unbacked(weight), requires_grad=False)
                module._parameters[name] = moved[id(weight)]
        for holder in (module._buffers, vars(module)):
            small = {k: v for k, v in holder.items() if isinstance(v, Tensor) and v.is_meta}
            holder.update({k: torch.zeros_like(v, device="cpu") for k, v in small.items()})
    return model


def _unbacked(like: Tensor) -> Tensor:
    if like.nbytes < 2**24:
        return torch.zeros_like(like, device="cpu")
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    pages = mmap.mmap(-1, like.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)


class SkipProducts(TorchDispatchMode):
    """Every matrix product gives zeros, without reading its operands."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket not in _PRODUCTS:
            return op(*args, **kwargs or {})
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        return torch.zeros_like(op(*args, **kwargs), device="cpu")


class HollowBackend(DryRunBackend):
    def compile(self, module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        forward = super().compile(module, inputs, patches)

        def run(*args: Any) -> Any:
            with SkipProducts():
                return forward(*args)

        return run
