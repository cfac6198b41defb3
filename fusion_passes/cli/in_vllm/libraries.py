"""Stand-ins for the libraries that a model's own code calls, where there is no GPU."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from fusion_passes.cli.hollow import tensors_in
from fusion_passes.vllm.hooks.imports import after_import


def _kernel(*args: Any, **kwargs: Any) -> None:
    """Like the real kernel, it asks for addresses, which stops a trace."""
    for x in tensors_in((args, kwargs)):
        x.data_ptr()


class _Library:
    def __getattr__(self, name: str) -> Any:
        return _kernel


@contextlib.contextmanager
def _on_stream(stream: Any) -> Iterator[None]:
    """Through `set_stream`, as PyTorch does it, so that a trace notices."""
    if stream is not None:
        torch.cuda.set_stream(stream)
    yield


def _flashinfer(jit: Any) -> None:
    for each in (jit.JitSpec, *jit.JitSpec.__subclasses__()):
        each.build_and_load = lambda spec: _Library()


def _capability(utils: Any) -> None:
    utils.get_compute_capability = lambda device: torch.cuda.get_device_capability()


def stand_in() -> None:
    """For the rest of the process, none of them compiles, fetches or launches a kernel."""
    vars(torch.cuda).update(stream=_on_stream)
    after_import("cutlass.cute", lambda cute: vars(cute).update(compile=lambda *a, **k: _kernel))
    after_import("tilelang.jit", lambda jit: setattr(jit.JITImpl, "__call__", _kernel))
    after_import("flashinfer.jit.core", _flashinfer)
    after_import("flashinfer.utils", _capability)
    os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
