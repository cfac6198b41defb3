"""The summary that `custom_passes` leaves in vLLM's log once a worker has warmed up.

vLLM compiles one of each kind of graph, so the passes see three layers of any number. The counts
for the whole model come from watching which compiled graph each piece is given. With a warm cache
vLLM may not look at the pieces at all, so the summary is also kept beside its cache.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm import envs

from fusion_passes.cache_key import cache_key
from fusion_passes.report import Report
from fusion_passes.vllm import releases
from fusion_passes.vllm.inductor_pass import VllmPass, logger
from fusion_patterns.engine.parameters import declare_inputs

_by_compiled_graph: dict[int, tuple[Any, Report]] = {}  # It holds the graph, to keep its id taken.
_by_piece: dict[tuple[Any, int], Report] = {}


@contextlib.contextmanager
def never_fatal() -> Iterator[None]:
    """A fault in the summary must not stop an engine."""
    try:
        yield
    except Exception as error:
        logger.warning("fusion-passes could not make its summary: %r", error)


def watch_compiles(pass_of: Callable[[Any], VllmPass | None], module: ModuleType) -> None:
    original: Any = getattr(getattr(module, "CompilerManager", None), "compile", None)
    if original is None:  # The counts are then those of the graphs that the passes saw.
        return

    @functools.wraps(original)
    def compile_piece(manager: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        # For `compile_sizes`, vLLM makes new example inputs, none of which is a parameter.
        inputs = graph.graph.find_nodes(op="placeholder")
        with declare_inputs([each.meta.get("example_value") for each in inputs]):
            compiled = original(manager, graph, *args, **kwargs)
        with never_fatal():
            if (ours := pass_of(manager.compilation_config)) is not None:
                new = ours.take_new_reports()
                _, report = _by_compiled_graph.setdefault(id(compiled), (compiled, new))
                # A piece that is compiled for several ranges of token counts is counted once.
                _by_piece.setdefault((manager, kwargs.get("graph_index", 0)), report)
        return compiled

    module.CompilerManager.compile = compile_piece


@never_fatal()
def summarise(
    config: Any, ours: VllmPass, takeovers: list[Report], speaks: bool, untraced: str | None = None
) -> None:
    pieces = list(_by_piece.values())
    _by_piece.clear()
    _by_compiled_graph.clear()
    unwatched = ours.take_new_reports()  # What was compiled in other ways than piece by piece.
    report = _total(pieces) if pieces else unwatched
    if not speaks:
        return

    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.compilation.counter import compilation_counter

    _warn_of_release()
    folder = Path(envs.VLLM_CACHE_ROOT, "torch_compile_cache", "fusion_passes")
    kept = folder / f"{cache_key(aot_compile_hash_factors(config))}.json"
    has_overrides = getattr(config.compilation_config, "custom_overrides", None)
    hint = "" if has_overrides else '; custom_overrides=["all"] needs no compiler'
    hint = f", and {untraced}{hint}" if untraced else hint
    if cause := why_not_compiled(config):
        logger.warning("fusion-passes: no pass ran, because %s%s", cause, hint)
    elif compilation_counter.num_aot_artifacts_loaded and not pieces and not untraced:
        try:
            _log(Report.from_json(kept.read_text()), *takeovers)
        except (OSError, ValueError):
            logger.info("fusion-passes: the graphs came from vLLM's cache, without their report")
    elif pieces or report != Report():
        _log(report, *takeovers)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            folder.mkdir(parents=True, exist_ok=True)
            (draft := kept.with_suffix(f".{os.getpid()}")).write_text(report.to_json())
            draft.replace(kept)
    else:
        logger.warning(
            "fusion-passes: no pass ran, because vLLM does not compile this model%s", hint
        )


@never_fatal()
def summarise_layers(report: Report, takeovers: list[Report], speaks: bool) -> None:
    """For a model whose decoder layers we have traced ourselves."""
    if speaks:
        _warn_of_release()
        _log(report, *takeovers)


def _warn_of_release() -> None:
    if not releases.is_supported():
        versions = releases.IN_WORDS, releases.installed()
        logger.warning("fusion-passes is tested with vLLM %s, not %s", *versions)


def why_not_compiled(config: Any) -> str | None:
    if config.model_config.enforce_eager:
        return "enforce_eager is set"
    if not config.compilation_config.mode:
        return "vLLM does not compile this model (compilation mode NONE)"
    if config.compilation_config.backend != "inductor":
        return f"vLLM compiles with {config.compilation_config.backend!r}, not Inductor"
    return None


def _total(parts: Iterable[Report]) -> Report:
    report = Report()
    for part in parts:
        report.add(part)
    return report


def _log(*parts: Report) -> None:
    logger.info("fusion-passes: %s", "; ".join(str(_total(parts)).splitlines()))
