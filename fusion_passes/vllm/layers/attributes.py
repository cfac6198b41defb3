"""The Python state around a layer, which a trace bakes in and a rewritten layer does not update."""

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from fusion_passes.vllm.known import is_ours
from fusion_passes.vllm.layers.calls import PLAIN

_DEPTH = 3
_CONTAINERS = dict, list, set, deque


class Snapshot:
    """Containers, each with a copy of what it held."""

    def __init__(self, spaces: Iterable[Any]) -> None:
        self._kept = [(x, x.copy()) for x in spaces]

    def _changed(self) -> list[tuple[Any, Any]]:
        return [(now, then) for now, then in self._kept if (now or then) and _differ(now, then)]

    def have_changed(self) -> bool:
        return bool(self._changed())

    def changes(self) -> "Snapshot":
        """Of the containers that have changed, as they are now."""
        return Snapshot(now for now, _ in self._changed())

    def changed_name(self) -> str:
        for now, then in self._changed():
            for name in now if isinstance(now, dict) else ():
                if name not in then or _differ([now[name]], [then[name]]):
                    return str(name)
        return "an attribute"

    def restore(self) -> None:
        for now, then in self._changed():
            now.clear()
            (now.update if isinstance(now, dict | set) else now.extend)(then)


class Attributes(Snapshot):
    """Those of the layer's modules, and of the objects in them."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(_spaces(layer.modules(), _contents, _DEPTH))
        self._addresses = [(x, x.data_ptr()) for x in layer.parameters()]

    def tensors(self) -> list[Tensor]:
        found = (x for _, then in self._kept for x in _values(then) if isinstance(x, Tensor))
        return list({id(x): x for x in found}.values())

    def have_changed(self) -> bool:
        has_moved = any(x.data_ptr() != address for x, address in self._addresses)
        return has_moved or super().have_changed()

    @contextlib.contextmanager
    def replaced(self, kinds: tuple[type, ...], stand_in: Any) -> Iterator[None]:
        """For a while, `stand_in` takes the place of each value of these types."""
        with contextlib.ExitStack() as undo:
            for now, _ in self._kept:
                if isinstance(now, dict | list):
                    for key, x in list(now.items() if isinstance(now, dict) else enumerate(now)):
                        if isinstance(x, kinds):
                            now[key] = stand_in
                            undo.callback(now.__setitem__, key, x)
            yield


def globals_of(layer: nn.Module) -> Snapshot:
    """Those of the files that define the layer's modules, and the plain data in them."""
    classes = {each for module in layer.modules() for each in type(module).__mro__[:-1]}
    homes = {x.__module__ for x in classes if not x.__module__.startswith("torch.")}

    def contents(x: Any) -> Any:
        is_data = type(x).__module__ in homes or isinstance(x, (*_CONTAINERS, SimpleNamespace))
        return _contents(x) if is_data and x is not __builtins__ else None

    return Snapshot(_spaces([vars(sys.modules[x]) for x in homes if x in sys.modules], contents, 2))


def _spaces(level: Iterable[Any], contents: Callable[[Any], Any], depth: int) -> Iterable[Any]:
    spaces: dict[int, Any] = {}
    for _ in range(depth):
        found = {id(x): x for x in map(contents, level) if x is not None}
        level = [y for key, x in found.items() if key not in spaces for y in _values(x)]
        spaces |= found
    return spaces.values()


def _contents(x: Any) -> Any:
    """The container in which `x` keeps what may change."""
    if isinstance(x, _CONTAINERS):
        return x
    is_opaque = isinstance(x, (*PLAIN, Tensor, type, ModuleType, FunctionType, MethodType))
    # PyTorch's ops fill in their attributes when they are first used.
    is_opaque |= type(x).__module__.startswith("torch.") and not isinstance(x, nn.Module)
    return None if is_opaque or is_ours(x) else getattr(x, "__dict__", None)


def _values(space: Any) -> Iterator[Any]:
    for x in space.values() if isinstance(space, dict) else space:
        if isinstance(x, tuple):
            yield from _values(x)
        else:
            yield x


def _differ(now: Any, then: Any) -> bool:
    if isinstance(now, set):
        return bool(now != then)
    if isinstance(now, dict):
        return now.keys() != then.keys() or _differ([now[key] for key in then], [*then.values()])
    return len(now) != len(then) or not all(
        a is b or (isinstance(a, PLAIN) and type(a) is type(b) and a == b)
        for a, b in zip(now, then, strict=True)
    )
