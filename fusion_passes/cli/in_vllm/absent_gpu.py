"""What vLLM's CUDA wheel needs of a GPU in order to build a model: answers, and no work."""

import contextlib
import ctypes
import importlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.utils._triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import KernelInterface

from fusion_kernels.cards.card import HOPPER, Card
from fusion_passes.cli.hollow import SkipWork, as_on_cuda, unbacked
from fusion_passes.cli.in_vllm import humming, libraries
from fusion_passes.cli.in_vllm.driver import DRIVER, build_stand_in
from fusion_passes.cli.outcome import Exit, Failure, gist


def pretend(card: Card, folder: Path) -> None:
    _load_driver(folder)
    major, minor = divmod(card.capability, 10)
    # Of these, only the capability decides which kernels vLLM takes.
    properties = SimpleNamespace(
        name=card.arch,
        major=major,
        minor=minor,
        multi_processor_count=HOPPER.sms,
        total_memory=80 * 2**30,
        shared_memory_per_block_optin=card.shared_memory,
        is_integrated=False,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": card.arch,
        "current_device": 0,
        "is_current_stream_capturing": False,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.accelerator.current_device_index = lambda: 0
    # With these, Dynamo puts a Triton kernel into its graph and finds out what that writes to.
    target = GPUTarget("cuda", card.capability, 32)
    driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    torch.utils._triton.has_triton = lambda *args, **kwargs: True  # type: ignore[assignment]
    try:
        importlib.import_module("vllm._C_stable_libtorch")
    except (ImportError, OSError) as error:
        raise Failure(
            f"--host vllm needs vLLM's build for CUDA, which does not load: {gist(error)}",
            Exit.UNAVAILABLE,
        ) from error
    importlib.import_module("vllm.v1.worker.cpu.shm")  # It stubs out streams, events and pinning.
    libraries.stand_in()
    humming.stand_in(card)
    _keep_block_scales()


def _keep_block_scales() -> None:
    """DeepGEMM lays out its weights' scales on the GPU. Only its own products read them."""
    from vllm.utils import deep_gemm

    load = deep_gemm._lazy_init

    def load_without_layouts() -> None:
        load()
        deep_gemm._transform_sf_into_required_layout_impl = lambda sf, *args, **kwargs: sf

    deep_gemm._lazy_init = load_without_layouts


def _load_driver(folder: Path) -> None:
    """vLLM's libraries, which define its ops, link to the driver."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(DRIVER)
        return
    if (compiler := shutil.which("cc") or shutil.which("gcc")) is None:
        raise Failure("--host vllm needs NVIDIA's driver, or else a C compiler", Exit.UNAVAILABLE)
    ctypes.CDLL(str(build_stand_in(folder, compiler)))


@contextlib.contextmanager
def without_work(shortcuts: bool = True) -> Iterator[None]:
    """Large tensors take no memory, CUDA is the CPU, and no kernel for a GPU is launched.

    Without `shortcuts`, what the CPU can compute it does.
    """
    no_launch = mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *a, **k: None)
    with no_launch, _OnCpu(), _SkipKernels(_needs_cuda) if shortcuts else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def in_a_step() -> Iterator[None]:
    """`without_work`, for a model that runs eagerly. vLLM's ops would look for a cache."""
    with without_work(shortcuts=False), _SkipKernels(lambda op: True), as_on_cuda():
        yield


def _is_cuda(given: Any) -> bool:
    return isinstance(given, str | torch.device) and str(given).partition(":")[0] == "cuda"


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is Tensor.cuda:
            return args[0]
        if op is Tensor.to:
            args = ["cpu" if _is_cuda(each) else each for each in args]
        if _is_cuda(kwargs.get("device")) or type(kwargs.get("device")) is int:
            kwargs = {**kwargs, "device": "cpu"}
        return op(*args, **kwargs)


class _SkipKernels(SkipWork):
    """An op that has only a CUDA kernel gives zeros, in the shapes that its fake function says."""

    def __init__(self, is_skipped: Callable[[Any], bool]) -> None:
        super().__init__()
        self._is_skipped = is_skipped

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace in ("aten", "prims") or not self._is_skipped(op):
            return super().__torch_dispatch__(op, types, args, kwargs)
        if not op._schema.returns:
            return None
        args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs or {}))
        return tree_map_only(Tensor, unbacked, op(*args, **kwargs))


def _needs_cuda(op: Any) -> bool:
    return op.has_kernel_for_dispatch_key("CUDA") and not op.has_kernel_for_dispatch_key("CPU")
