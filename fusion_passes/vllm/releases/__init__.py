"""The releases of vLLM that the adapter is tested with, and the repairs of their bugs."""

import functools
import importlib
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

SUPPORTED = ("0.26", "0.35", "0.36")
IN_WORDS = f"{', '.join(SUPPORTED[:-1])} and {SUPPORTED[-1]}"


def installed() -> str:
    try:
        return version("vllm")
    except PackageNotFoundError:
        return "of unknown version"


def _release() -> str:
    return ".".join(installed().split(".")[:2])


def is_supported() -> bool:
    return _release() in SUPPORTED


@functools.cache
def repair(name: str) -> Callable[..., Any]:
    """The function `name` of the installed release's module, or else one that does nothing."""
    path = f"{__name__}.v{_release().replace('.', '_')}"
    module = importlib.import_module(path) if find_spec(path) else None
    return getattr(module, name, lambda *args: None)


def cannot_hook(cause: str) -> RuntimeError:
    return RuntimeError(
        f"fusion-passes cannot hook custom_passes into vLLM {installed()}: {cause}. "
        f"The supported releases are {IN_WORDS}."
    )
