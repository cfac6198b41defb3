"""Turning overrides on and off in this process, and in each worker of an engine."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger

from fusion_kernels.cards.card import card_of
from fusion_kernels.cards.problem import Baseline, Problem
from fusion_passes.selection import is_forced, select_names
from fusion_passes.vllm.hooks import workers
from fusion_passes.vllm.overrides.sites import Layers, Setting, Unfit
from fusion_passes.vllm.overrides.table import OVERRIDES

logger = init_logger("vllm.fusion_passes")


@dataclass
class _State:
    setting: Setting
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    installed: int = 0


_applied: dict[str, _State] = {}
_for_an_engine: list[str] = []


@dataclass
class Outcome:
    replaced: list[str] = field(default_factory=list)
    """The overrides that are in place."""
    layers: dict[str, int] = field(default_factory=dict)
    """For those that go by layer, the sites."""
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
    from vllm.platforms import current_platform

    outcome, force, device_type = Outcome(), force or is_forced(), current_platform.device_type
    for name in select(names):
        override = OVERRIDES[name]
        try:
            if name in _applied and any(site.is_displaced() for site in override.sites):
                undo([name])
            if name not in _applied:
                _check(name, torch.device(device_type), force, captures)
            _install(name, Setting(device_type, force, config))
        except Unfit as reason:
            outcome.skipped.append((name, str(reason)))
            continue
        setting = _applied[name].setting
        outcome.skipped += [(name, skip.reason) for skip in setting.layers.skipped]
        if override.needs_model and not setting.layers.counts.total():
            continue
        outcome.replaced.append(name)
        outcome.layers |= {name: setting.layers.counts.total()} if override.needs_model else {}
        if not setting.force and _unprofitable(name, torch.device(device_type), captures=False):
            outcome.captured.append(name)
    return outcome


def undo(names: str | Iterable[str] = ("all",)) -> None:
    """Give vLLM its own code back. CUDA graphs keep the kernels that they were captured with."""
    for name in select(names):
        if name in _applied:
            _applied.pop(name).undo.close()


def _check(name: str, device: torch.device, force: bool, captures: bool) -> None:
    if envs.VLLM_BATCH_INVARIANT:
        raise Unfit("VLLM_BATCH_INVARIANT is set, and our launch settings depend on the batch")
    if not force and (reason := _unprofitable(name, device, captures)):
        raise Unfit(reason)


def _unprofitable(name: str, device: torch.device, captures: bool) -> str | None:
    return card_of(device).loses(name, Problem(captured=captures), against=Baseline.VLLM_OP)


def _install(name: str, setting: Setting) -> None:
    """The sites that are not in place yet. One that goes by layer waits for the model."""
    state = _applied.setdefault(name, _State(setting))
    state.setting.config = setting.config
    try:
        for site in OVERRIDES[name].sites[state.installed :]:
            if isinstance(site, Layers) and setting.config is None:
                return
            state.undo.callback(site.install(state.setting))
            state.installed += 1
    except BaseException:
        undo([name])
        raise


def start_worker(wrapper: Any) -> None:
    config = wrapper.vllm_config
    names = select(getattr(config.compilation_config, "custom_overrides", None) or [])
    undo([*_for_an_engine, *names])  # An earlier engine in this process has left its own.
    _for_an_engine[:] = names
    if not names:
        return

    def apply_to(loaded: Any) -> Outcome:
        captures = bool(config.compilation_config.cudagraph_mode)
        return apply(names, config=loaded, captures=captures)

    def finish() -> None:
        outcome = apply_to(config)
        undo(outcome.captured)
        if workers.speaks(wrapper):
            logger.info("fusion-passes: %s", outcome)

    workers.around(wrapper, "load_model", lambda: apply_to(None), lambda: apply_to(config))
    workers.around(wrapper, "compile_or_warm_up_model", after=finish)
