"""Our kernels in place of vLLM's eager layers and ops, for the models that it does not compile.

`compilation_config={"custom_overrides": ["all"]}` does the same in each worker.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Problem
from fusion_passes.selection import is_forced, select_names
from fusion_passes.vllm.known import batch_invariance
from fusion_passes.vllm.table import OVERRIDES
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage

__all__ = ["Outcome", "apply", "undo"]

_applied: dict[str, tuple[Installation, bool]] = {}
"""Each override that is in place, and whether it was forced."""


@dataclass
class Outcome:
    replaced: list[str] = field(default_factory=list)
    """The overrides that are in place."""
    layers: dict[str, int] = field(default_factory=dict)
    """For those that go by layer, how many layers, or parts of layers, are ours."""
    captured: list[str] = field(default_factory=list)
    """Those of `replaced` that are to be undone once CUDA graphs have been captured."""
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Each name with a reason. An override that goes by layer may be here and in `replaced`."""

    def __str__(self) -> str:
        counts = {name: f" x{count}" for name, count in self.layers.items()}
        lasting = [n + counts.get(n, "") for n in self.replaced if n not in self.captured]
        parts = [f"replaced: {', '.join(lasting) or 'nothing'}"]
        parts += [f"in CUDA graphs also: {', '.join(self.captured)}"] * bool(self.captured)
        by_reason: dict[str, dict[str, None]] = {}
        for name, reason in self.skipped:
            by_reason.setdefault(reason, {})[name] = None
        left = (f"left {', '.join(names)}: {reason}" for reason, names in by_reason.items())
        return "; ".join([*parts, *left])


def select(names: str | Iterable[str]) -> list[str]:
    return select_names(names, tuple(OVERRIDES), "override")


def apply(
    names: str | Iterable[str] = ("all",),
    force: bool = False,
    config: Any = None,
    captures: bool = False,
) -> Outcome:
    """Put the overrides in place that are faster, or with `force` all that fit this vLLM.

    Call it before the model is built, and again with its `VllmConfig` once it is loaded. `captures`
    adds those that only win in CUDA graphs.
    """
    stage = Stage.NO_MODEL if config is None else Stage.READY
    return advance(names, stage, force, config, captures)


def advance(
    names: str | Iterable[str], stage: Stage, force: bool, config: Any, captures: bool
) -> Outcome:
    """`apply`, for a worker that has got as far as `stage`."""
    from vllm.platforms import current_platform

    outcome, force = Outcome(), force or is_forced()
    device = torch.device(current_platform.device_type)
    for name in select(names):
        row = OVERRIDES[name]
        if name in _applied and any(each.is_displaced() for each in row.takeovers):
            undo([name])
        if name not in _applied:
            if reason := batch_invariance() or (
                not force and _unprofitable(name, device, captures)
            ):
                outcome.skipped.append((name, reason))
                continue
            _applied[name] = Installation(name, row.takeovers), force
        installation, was_forced = _applied[name]
        installation.advance(stage, Place(device, was_forced, config))
        outcome.skipped += [(name, skip.reason) for skip in installation.report.skipped]
        layers = installation.report.counts.total()
        if installation.has_failed:
            undo([name])
        elif layers or not row.needs_model:
            outcome.replaced.append(name)
            outcome.layers |= {name: layers} if layers else {}
            if not was_forced and _unprofitable(name, device, captures=False):
                outcome.captured.append(name)
    return outcome


def undo(names: str | Iterable[str] = ("all",)) -> None:
    """Give vLLM its own code back. CUDA graphs keep the kernels that they were captured with."""
    for name in select(names):
        if name in _applied:
            _applied.pop(name)[0].undo()


def _unprofitable(name: str, device: torch.device, captures: bool) -> str | None:
    return card_of(device).loses(name, Problem(captured=captures), against=Baseline.VLLM_OP)
