"""What stands in for an H100: vLLM's own CUDA platform, over tensors on the meta device."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from fusion_passes.cli.in_vllm import libraries

_SHARED_MEMORY = 232448
_H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132, warp_size=32,
    total_memory=80 * 2**30, shared_memory_per_block_optin=_SHARED_MEMORY, is_integrated=False,
    max_threads_per_multi_processor=2048, L2_cache_size=50 * 2**20,
)  # fmt: skip


def _idle(*args: Any, **kwargs: Any) -> None:
    pass


class _Event:
    __init__ = record = wait = synchronize = _idle


class _Stream:
    __init__ = synchronize = _idle
    cuda_stream, device = 0, torch.device("meta")

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def wait_event(self, other: Any) -> None:
        """Through an event, as PyTorch does it, so that a trace notices."""
        _Event().wait()

    wait_stream = wait_event


def install() -> None:
    """For the rest of the process. Nothing may have asked vLLM for its platform yet."""
    ctypes.CDLL(os.environ["FUSION_TEST_DRIVER"])
    answers = {"get_device_properties": _H100, "get_device_capability": (9, 0)}
    answers |= {"get_device_name": _H100.name, "current_device": 0, "current_stream": _Stream()}
    answers |= {"is_current_stream_capturing": False, "set_stream": None, "synchronize": None}
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    vars(torch.cuda).update(Event=_Event, Stream=_Stream)
    vars(torch.cuda).update(_exchange_device=_idle, _maybe_exchange_device=_idle)
    vars(torch.accelerator).update(current_device_index=lambda: 0, synchronize=_idle)
    torch.accelerator.device_index = contextlib.nullcontext  # type: ignore[assignment, misc]
    # Without a driver, the real one ends the process.
    limits = SimpleNamespace(
        get_max_shared_memory_per_block_device_attribute=lambda device: _SHARED_MEMORY
    )
    vars(torch.ops)["_C_cuda_utils"] = limits

    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Hopper(NonNvmlCudaPlatform):
        dist_backend = "gloo"
        device_count = classmethod(lambda cls: 1)
        is_pin_memory_available = classmethod(lambda cls: False)

    platforms.current_platform = Hopper()

    from vllm.utils import torch_utils

    torch_utils._current_stream_tls.value = _Stream()
    vars(torch).update(Event=_Event, Stream=_Stream)
    libraries.stand_in()


def _is_gpu(x: Any) -> bool:
    return isinstance(x, str | torch.device) and str(x).startswith("cuda")


class _OnMeta(TorchFunctionMode):
    """For code that names its device."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op is torch.Tensor.cuda:
            return args[0].to("meta")
        if op is torch.Tensor.to:
            args = ["meta" if _is_gpu(x) else x for x in args]
        if op is not torch.device and (_is_gpu(x := kwargs.get("device")) or isinstance(x, int)):
            kwargs["device"] = "meta"
        kwargs.pop("pin_memory", None)
        return op(*args, **kwargs)


@contextlib.contextmanager
def as_on_cuda() -> Iterator[None]:
    """Around a model's code."""
    is_cuda = property(lambda x: x.device.type == "meta")
    with mock.patch.object(torch.Tensor, "is_cuda", is_cuda, create=True), _OnMeta():
        yield


class _NoKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype, device="cpu").item()
        if op.namespace != "aten" and not op._schema.returns and any(x.is_meta for x in tensors):
            return None
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Outside a trace, a kernel that only writes into its arguments has nothing to do.

    A value that is read back, such as a scale, is 1.
    """
    with mock.patch.object(KernelInterface, "__getitem__", lambda *_: _idle), _NoKernels():
        yield
