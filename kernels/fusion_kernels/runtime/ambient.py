"""Running an op's PyTorch code whatever the caller has switched on. All of it is thread-local."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

T = TypeVar("T")

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def isolated(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)` without autocast or a default device, which is a function mode."""
    with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        return function(*args)


def isolated_in_float32(device: torch.device, function: Callable[..., T], *args: Any) -> T:
    """`isolated`, and no product on `device` rounds its float32 operands to TF32 or bfloat16."""
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if library.matmul.fp32_precision in ("none", "ieee"):
        return isolated(function, *args)
    with _WideProducts():
        return isolated(function, *args)


class _WideProducts(TorchDispatchMode):
    """The switches for float32 are process-wide, so they stay on, and products go to float64."""

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if op.overloadpacket in _PRODUCTS and args[0].dtype == torch.float32:
            out = kwargs.pop("out", None)
            wide = op.overloadpacket(*tree_map_only(Tensor, Tensor.double, args), **kwargs)
            return wide.float() if out is None else out.copy_(wide)
        if op.has_kernel_for_dispatch_key(_COMPOSITE):  # Below autograd, `linear` arrives whole.
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        return op(*args, **kwargs)
