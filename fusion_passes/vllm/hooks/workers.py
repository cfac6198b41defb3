"""Acting in each of vLLM's workers as it starts."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fusion_passes.vllm import releases
from fusion_passes.vllm.hooks.imports import after_import


@functools.cache
def on_start(action: Callable[[Any], Any]) -> None:
    """Call `action` with each worker's wrapper, before the worker has a device or a model."""

    def watch(module: ModuleType) -> None:
        original = getattr(getattr(module, "WorkerWrapperBase", None), "init_device", None)
        if original is None:
            raise releases.cannot_hook("it has no WorkerWrapperBase.init_device")

        @functools.wraps(original)
        def init_device(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
            action(wrapper)
            return original(wrapper, *args, **kwargs)

        module.WorkerWrapperBase.init_device = init_device

    after_import("vllm.v1.worker.worker_base", watch)


def around(wrapper: Any, step: str, before: Any = None, after: Any = None) -> None:
    """Call `before` and `after`, without arguments, when the worker takes that step."""
    original = getattr(wrapper, step)

    def surrounded(*args: Any, **kwargs: Any) -> Any:
        if before is not None:
            before()
        result = original(*args, **kwargs)
        if after is not None:
            after()
        return result

    setattr(wrapper, step, surrounded)


def speaks(wrapper: Any) -> bool:
    """One worker on each machine writes to the log."""
    return getattr(wrapper.worker, "local_rank", 0) == 0
