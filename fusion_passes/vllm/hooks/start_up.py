"""What `custom_passes` and `custom_overrides` do in each worker as it starts."""

import contextlib
import functools
from typing import Any

from fusion_kernels.runtime.op import expect_tokens
from fusion_passes.report import Report, Skip
from fusion_passes.vllm import overrides, releases
from fusion_passes.vllm.hooks import summary, warm_up, workers
from fusion_passes.vllm.hooks.imports import after_import
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_passes.vllm.layers import engines
from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage

POST_PASS = "post_grad_custom_post_pass"
_latest_overrides: list[str] = []


class PluginPass(VllmPass):
    """The pass that `custom_passes` installs. Every process that gets one hooks its workers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.uncut: list[str] = []
        """What was taken out of vLLM's default `splitting_ops`."""
        _install_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        _install_hooks()

    def announce(self, report: Report) -> None:
        logger.debug("fusion-passes, in one graph: %s", report)


@functools.cache
def _install_hooks() -> None:
    after_import("vllm.compilation.backends", functools.partial(summary.watch_compiles, _pass_of))
    workers.on_start(StartUp)


def _pass_of(compilation_config: Any) -> PluginPass | None:
    found = compilation_config.inductor_compile_config.get(POST_PASS)
    return found if isinstance(found, PluginPass) else None


def _compiled_models() -> int:
    """Of all engines that this process has had."""
    from vllm.compilation.counter import compilation_counter

    return compilation_counter.num_models_seen


def cut_at_remote_writes(config: Any) -> None:
    """A latent write that leaves the GPU must stay out of CUDA graphs."""
    compilation, write = config.compilation_config, PASSES["mla"].cache_write
    is_shared = config.parallel_config.prefill_context_parallel_size > 1
    is_on_host = getattr(config.attention_config, "hisparse_config", None) is not None
    uncut = compilation.inductor_compile_config[POST_PASS].uncut
    if (is_shared or is_on_host) and write in uncut and write not in compilation.splitting_ops:
        compilation.splitting_ops.append(write)


class StartUp:
    """Follows one worker through its stages. The worker's wrapper keeps it alive."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.config = wrapper, wrapper.vllm_config
        compilation = self.config.compilation_config
        self.ours, self.passes = _pass_of(compilation), list[Installation]()
        self.overriding = overrides.select(getattr(compilation, "custom_overrides", None) or [])
        # An earlier engine in this process has left its own.
        overrides.undo([*_latest_overrides, *self.overriding])
        _latest_overrides[:] = self.overriding
        if self.ours is None and not self.overriding:
            return
        self.compiles = self.ours is not None and not summary.why_not_compiled(self.config)
        self.untraced: str | None = None
        """Why the layers are not traced, if vLLM does not compile the model."""
        self.traces = self.is_compiled = False
        self.earlier_models = _compiled_models()
        self.layers: list[Any] = []
        if self.ours is not None:
            cut_at_remote_writes(self.config)
        workers.around(wrapper, "load_model", self._no_model, self._loaded)
        workers.around(wrapper, "compile_or_warm_up_model", self._ready, self._warm)
        workers.around(wrapper, "shutdown", self._undo_passes)

    def _consider_tracing(self) -> None:
        if self.ours is not None and not self.config.model_config.enforce_eager:
            self.untraced = engines.why_not(
                self.config, self.wrapper.worker.device, self.ours.force
            )
            self.traces = self.untraced is None

    def _reach(self, stage: Stage) -> overrides.Outcome:
        force = self.ours is not None and self.ours.force
        for each in self.passes:
            each.advance(stage, Place(self.wrapper.worker.device, force, self.config))
        captures = bool(self.config.compilation_config.cudagraph_mode)
        return overrides.advance(self.overriding, stage, False, self.config, captures)

    def _no_model(self) -> None:
        if not self.config.compilation_config.mode:
            self._consider_tracing()
        if self.ours is not None and (self.compiles or self.traces):
            names = [name for name in self.ours.selection.names if name in PASSES]
            self.passes = self.passes or [Installation(x, PASSES[x].takeovers) for x in names]
        self._reach(Stage.NO_MODEL)

    def _loaded(self) -> None:
        is_compilable = _compiled_models() > self.earlier_models
        self.is_compiled = self.compiles and is_compilable
        if not is_compilable:
            if self.compiles:
                self._consider_tracing()
            if not self.traces:
                self._undo_passes()
        if self.ours is not None:
            self.ours.build(self.config)
        self._reach(Stage.LOADED)

    def _ready(self) -> None:
        if self.traces and not engines.captured_sizes(self.config):
            self.traces, self.untraced = False, "it captures no full CUDA graph for small batches"
            self._undo_passes()
        worker = self.wrapper.worker
        with contextlib.ExitStack() as stack:
            if (self.is_compiled or self.traces) and warm_up.is_wanted(worker, self.config):
                steps = warm_up.WarmUp(worker.model_runner, self.config)
                stack.enter_context(steps.around_takeovers())
            self.outcome = self._reach(Stage.READY)
        if self.traces and self.ours is not None:
            from fusion_passes.vllm.layers.captured import CapturedLayers

            self.layers.append(CapturedLayers(worker.get_model(), self.config, self.ours))
        if self.compiles:
            releases.repair("warm_up")(worker.model_runner, self.config)

    def _warm(self) -> None:
        expect_tokens(())
        overrides.undo(self.outcome.captured)
        speaks = workers.speaks(self.wrapper)
        reports = [each.report for each in self.passes]
        if self.ours is not None and self.ours.withheld:
            reports.append(Report(skipped=[Skip("all", self.ours.withheld)]))
        if self.traces:
            summary.summarise_layers(self.layers[-1].finish(), reports, speaks)
        elif self.ours is not None:
            summary.summarise(self.config, self.ours, reports, speaks, self.untraced)
        if self.overriding and speaks:
            logger.info("fusion-passes: %s", self.outcome)

    def _undo_passes(self) -> None:
        for each in self.passes:
            each.undo()
