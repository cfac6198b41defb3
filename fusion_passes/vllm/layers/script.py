"""The ops that a layer calls, written down so that two layers can be told to be of one kind."""

import gc
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary
from vllm.utils.torch_utils import LayerName

from fusion_passes.vllm.layers.calls import Declined
from fusion_passes.vllm.layers.launches import Launch


class OtherKind(Declined):
    """The layer has left the script that it was expected to follow."""


def key_of(own: Any) -> Any:
    return id(own) if isinstance(own, Tensor) else own.value


class Script(TorchDispatchMode):
    """Weights, buffers and layer names appear in `lines` by number, and are collected in `own`."""

    def __init__(self, expected: list[str] | None) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.own: list[Any] = []
        self.launches: list[Launch] = []
        self._expected, self._own_names = expected, dict[Any, str]()
        self._aliases: dict[int, Tensor] = {}
        self._names, self._fakes = WeakIdKeyDictionary(), list[weakref.ref[Tensor]]()

    def write(self, *parts: Any) -> None:
        line = repr(pytree.tree_map_only((Tensor, LayerName), self._name, parts))
        self.lines.append(line)
        if self._expected is not None and self._expected[len(self.lines) - 1 :][:1] != [line]:
            raise OtherKind("it is of another kind")

    def has_leaked(self) -> bool:
        """Whether a fake tensor has outlived the run."""
        if any(each() is not None for each in self._fakes):
            gc.collect()
        return any(each() is not None for each in self._fakes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        args, kwargs = pytree.tree_map_only(nn.Parameter, self._plain, (args, kwargs or {}))
        self.write(op, args, kwargs)
        self.number(result := op(*args, **kwargs))
        return result

    def number(self, values: Any) -> None:
        for x in pytree.tree_leaves(values):
            if isinstance(x, FakeTensor) and x not in self._names:
                self._names[x] = f"%{len(self._fakes)}"
                self._fakes.append(weakref.ref(x))

    def _name(self, x: Any) -> str:
        if isinstance(x, FakeTensor):
            if x not in self._names:
                raise Declined("it computes a tensor in a way that a trace cannot follow")
            return self._names[x]
        if key_of(x) not in self._own_names:
            facts: Any = [type(x)]
            if isinstance(x, Tensor):
                facts += x.shape, x.stride(), x.storage_offset(), x.dtype, x.device
            self._own_names[key_of(x)] = f"own {len(self.own)} {facts}"
            self.own.append(x)
        return self._own_names[key_of(x)]

    def _plain(self, x: nn.Parameter) -> Tensor:
        """A fake tensor cannot be made of vLLM's subclasses of `Parameter`, only of an alias."""
        is_wrapper = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if type(x) is nn.Parameter or is_wrapper:
            return x
        if id(x) not in self._aliases:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self._aliases[id(x)] = nn.Parameter(x.data, requires_grad=False)
        return self._aliases[id(x)]
