"""The summary that `custom_passes` leaves in vLLM's log once a worker has warmed up.

vLLM compiles one of each kind of graph, so the passes see three layers of any number. The counts
for the whole model come from watching which compiled graph each piece is given. With a warm cache
vLLM may not look at the pieces at all, so the summary is also kept beside its cache.
"""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm import envs

from fusion_passes.cache_key import cache_key
from fusion_passes.report import Report
from fusion_passes.vllm import releases
from fusion_passes.vllm.hooks import stack, workers
from fusion_passes.vllm.hooks.configure import cut_at_remote_writes
from fusion_passes.vllm.hooks.imports import after_import
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_passes.vllm.releases import v0_26 as warm_up
from fusion_patterns.engine.parameters import declare_inputs

# The passes that stand in for a part of an opaque op, and what puts each in its place.
_ROUTES = {
    "attention": "fusion_passes.vllm.takeovers.decodes:route_decodes",
    "mla": "fusion_passes.vllm.takeovers.latent_decodes:route_latents",
    "linear_attention": "fusion_passes.vllm.takeovers.lightning:route_lightning",
    "moe": "fusion_passes.vllm.takeovers.experts:route_experts",
}


class PluginPass(VllmPass):
    """The pass that `custom_passes` installs. Every process that gets one joins in the summary."""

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


_by_compiled_graph: dict[int, tuple[Any, Report]] = {}  # It holds the graph, to keep its id taken.
_by_piece: dict[tuple[Any, int], Report] = {}


@functools.cache
def _install_hooks() -> None:
    after_import("vllm.compilation.backends", _watch_compiles)
    workers.on_start(_start_worker)


def _pass_of(compilation_config: Any) -> PluginPass | None:
    found = compilation_config.inductor_compile_config.get("post_grad_custom_post_pass")
    return found if isinstance(found, PluginPass) else None


def _watch_compiles(module: ModuleType) -> None:
    original = workers.method(module, "CompilerManager", "compile")

    @functools.wraps(original)
    def compile_piece(manager: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        # For `compile_sizes`, vLLM makes new example inputs, none of which is a parameter.
        inputs = graph.graph.find_nodes(op="placeholder")
        with declare_inputs([each.meta.get("example_value") for each in inputs]):
            compiled = original(manager, graph, *args, **kwargs)
        if (ours := _pass_of(manager.compilation_config)) is not None:
            new = ours.take_new_reports()
            _, report = _by_compiled_graph.setdefault(id(compiled), (compiled, new))
            # A piece that is compiled for several ranges of token counts is counted once.
            _by_piece.setdefault((manager, kwargs.get("graph_index", 0)), report)
        return compiled

    module.CompilerManager.compile = compile_piece


def _start_worker(wrapper: Any) -> None:
    config, routed = wrapper.vllm_config, list[Report]()
    if (ours := _pass_of(config.compilation_config)) is None:
        return
    cut_at_remote_writes(config)
    if "moe" in ours.selection.names and not _why_not_compiled(config):
        # Before vLLM profiles its memory, which with `force` then counts ours.
        workers.around(
            wrapper, "load_model",
            lambda: _call("moe", "fusion_passes.vllm.takeovers.experts:offer_layer"),
            lambda: _route(config, wrapper.worker.device, ["moe"]),
        )  # fmt: skip

    def before_warm_up() -> None:
        worker = wrapper.worker
        routed.append(_route(config, worker.device, _ROUTES))
        if not _why_not_compiled(config):
            warm_up.limit(worker.model_runner, config)
            worker.execute_model = stack.with_room(worker.execute_model)

    workers.around(
        wrapper, "compile_or_warm_up_model", before_warm_up,
        lambda: _summarise(config, routed.pop(), workers.speaks(wrapper)),
    )  # fmt: skip


def _route(config: Any, device: Any, names: Iterable[str]) -> Report:
    from vllm.compilation.counter import compilation_counter

    ours = _pass_of(config.compilation_config)
    assert ours is not None
    is_compiled = compilation_counter.num_models_seen and not _why_not_compiled(config)
    report = Report()
    for name in [name for name in names if name in ours.selection.names and is_compiled]:
        report.add(_call(name, _ROUTES[name], config, device, ours.force))
    return report


def _call(name: str, function: str, *args: Any) -> Any:
    try:
        return pkgutil.resolve_name(function)(*args)
    except (ImportError, AttributeError) as error:
        raise releases.cannot_hook(f"{error} (with '-{name}' the other passes run)") from error


def _summarise(config: Any, routed: Report, speaks: bool) -> None:
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.compilation.counter import compilation_counter

    ours, compiled = _pass_of(config.compilation_config), bool(_by_piece)
    assert ours is not None
    report = ours.take_new_reports()  # What was compiled in other ways than piece by piece.
    if compiled:
        report = Report()
    for piece in _by_piece.values():
        report.add(piece)
    _by_piece.clear()
    _by_compiled_graph.clear()
    if not speaks:
        return

    if not releases.is_supported():
        versions = releases.IN_WORDS, releases.installed()
        logger.warning("fusion-passes is tested with vLLM %s, not %s", *versions)
    folder = Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache", "fusion_passes")
    kept = folder / f"{cache_key(aot_compile_hash_factors(config))}.json"
    has_overrides = getattr(config.compilation_config, "custom_overrides", None)
    hint = "" if has_overrides else '; custom_overrides=["all"] needs no compiler'
    if cause := _why_not_compiled(config):
        logger.warning("fusion-passes: no pass ran, because %s%s", cause, hint)
    elif compilation_counter.num_aot_artifacts_loaded and not compiled:
        try:
            logger.info("fusion-passes: %s", _one_line(Report.from_json(kept.read_text()), routed))
        except (OSError, ValueError):
            logger.info("fusion-passes: the graphs came from vLLM's cache, without their report")
    elif compiled or report != Report():
        logger.info("fusion-passes: %s", _one_line(report, routed))
        with contextlib.suppress(OSError):  # A read-only cache must not stop the server.
            folder.mkdir(parents=True, exist_ok=True)
            (draft := kept.with_suffix(f".{os.getpid()}")).write_text(report.to_json())
            draft.replace(kept)
    else:
        logger.warning(
            "fusion-passes: no pass ran, because vLLM does not compile this model%s", hint
        )


def _why_not_compiled(config: Any) -> str | None:
    if config.model_config.enforce_eager:
        return "enforce_eager is set"
    if not config.compilation_config.mode:
        return "vLLM does not compile this model (compilation mode NONE)"
    if config.compilation_config.backend != "inductor":
        return f"vLLM compiles with {config.compilation_config.backend!r}, not Inductor"
    return None


def _one_line(*parts: Report) -> str:
    report = Report()
    for part in parts:
        report.add(part)
    return "; ".join(str(report).splitlines())
