"""The one way in which our kernels take the place of vLLM's code, and give it back."""

import contextlib
import dataclasses
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fusion_passes.report import Report, Skip
from fusion_passes.vllm.known import is_ours

Undo = Callable[[], Any]


class DamagedModel(RuntimeError):
    """A check has changed what a layer computes. Leaving the layer to vLLM would not undo that."""


class Stage(enum.IntEnum):
    """How far a worker has started."""

    NO_MODEL = 0
    LOADED = 1
    """Before vLLM profiles its memory, which then counts ours."""
    READY = 2
    """Before the warm-up. The caches exist, and the mode of CUDA graphs is final."""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a takeover may go in: one layer of a model, or else the whole process."""

    device: torch.device
    force: bool
    config: Any = None
    layer: Any = None


class Takeover(ABC):
    stage = Stage.READY
    """When it goes in. At `NO_MODEL` it does so once for the process, and later for each layer."""
    is_counted = True

    def serves(self, layer: Any) -> bool:
        """Whether the layer is of our kind. The summary is silent about the others."""
        return False

    @abstractmethod
    def unsupported(self, place: Place) -> str | None:
        """Why it cannot run there, which includes all that is not as it knows it."""

    def unprofitable(self, place: Place) -> str | None:
        """Why it does not pay there. `force` overrules this."""
        return None

    def declines(self, place: Place, requests: int, queries: int) -> str | None:
        """Why, once installed, it leaves a batch of `queries` new tokens a request to vLLM."""
        return None

    @abstractmethod
    def install(self, place: Place) -> Undo: ...

    def is_displaced(self) -> bool:
        """Whether vLLM has undone the installation."""
        return False


def replace(owner: Any, name: str, ours: Any) -> Undo:
    """Set an attribute of one object or module, unless it is ours already."""
    own = vars(owner)
    earlier = {name: own[name]} if name in own else {}
    if own.get(name) is ours or is_ours(own.get(name)):
        return lambda: None
    own[name] = ours

    def undo() -> None:
        if own.get(name) is ours:  # What was set after it is someone else's.
            del own[name]
            own.update(earlier)

    return undo


class Installation:
    """The takeovers of one pass or override, put in place stage by stage."""

    def __init__(self, name: str, takeovers: Iterable[Takeover]) -> None:
        self.name, self.waiting, self.report = name, list(takeovers), Report()
        self.has_failed = False
        """A takeover for the whole process was left, and so were all the others."""
        self.outcomes: list[tuple[Takeover, Place, str | None]] = []
        """For each layer that a takeover serves, why it was not installed."""
        self._undos = contextlib.ExitStack()

    def advance(self, stage: Stage, place: Place) -> None:
        while self.waiting and self.waiting[0].stage <= stage:
            takeover = self.waiting.pop(0)
            if takeover.stage is not Stage.NO_MODEL:
                self._each_layer(takeover, place)
            elif reason := self._install(takeover, place):
                self.report.skipped.append(Skip(self.name, reason))
                self.has_failed = True
                self.undo()

    def undo(self) -> None:
        self.waiting.clear()
        self.outcomes.clear()
        self._undos.close()

    def _each_layer(self, takeover: Takeover, place: Place) -> None:
        for name, layer in place.config.compilation_config.static_forward_context.items():
            if not takeover.serves(layer):
                continue
            here = dataclasses.replace(place, layer=layer)
            self.outcomes.append((takeover, here, reason := self._install(takeover, here)))
            if reason is None:
                self.report.counts.update([self.name] * takeover.is_counted)
            elif (skip := Skip(self.name, reason, name)) not in self.report.skipped:
                self.report.skipped.append(skip)

    def _install(self, takeover: Takeover, place: Place) -> str | None:
        """Returns why not."""
        try:
            reason = takeover.unsupported(place)
            if reason := reason or (None if place.force else takeover.unprofitable(place)):
                return reason
            self._undos.callback(takeover.install(place))
        except DamagedModel:
            raise
        except Exception as error:
            return f"looking at vLLM's code raised {type(error).__name__}: {error}"
        return None
