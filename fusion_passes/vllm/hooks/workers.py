"""Acting in each of vLLM's workers as it starts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from fusion_passes.vllm import releases
from fusion_passes.vllm.hooks.imports import after_import

_recordings: list[contextlib.ExitStack] = []


def method(module: ModuleType, owner: str, name: str) -> Any:
    if (found := getattr(getattr(module, owner, None), name, None)) is None:
        raise releases.cannot_hook(f"it has no {owner}.{name}")
    return found


@functools.cache
def on_start(action: Callable[[Any], None]) -> None:
    """Call `action` with each worker's wrapper, before the worker has a device or a model."""

    def watch(module: ModuleType) -> None:
        original = method(module, "WorkerWrapperBase", "init_device")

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


def stand_in(owner: Any, name: str, replacement: Any) -> None:
    """Set an attribute of one object or module, so that `recording` can undo it."""
    own, earlier = vars(owner), {name: vars(owner)[name]} if name in vars(owner) else {}
    own[name] = replacement

    def remove() -> None:
        if own.get(name) is replacement:  # What was set after it is someone else's.
            del own[name]
            own.update(earlier)

    if _recordings:
        _recordings[-1].callback(remove)


@contextlib.contextmanager
def recording() -> Iterator[contextlib.ExitStack]:
    """The stand-ins that are set inside are removed at the end, unless taken with `pop_all`."""
    with contextlib.ExitStack() as stack:
        _recordings.append(stack)
        try:
            yield stack
        finally:
            _recordings.pop()
