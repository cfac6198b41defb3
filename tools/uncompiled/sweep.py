"""One process that traces each model's first layers, and runs the passes without code."""

import contextlib
import re
import sys
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from vllm import config
from vllm.forward_context import set_forward_context

from fusion_passes.cli.in_vllm.uncompiled import noting
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.compile.dry_run import passes_only
from fusion_passes.report import Report
from fusion_passes.vllm import VllmPass
from fusion_passes.vllm.layers import compiling
from fusion_passes.vllm.layers.calls import Call, Declined
from fusion_passes.vllm.layers.captured import decoder_layers
from fusion_passes.vllm.layers.tracing import in_words, rehearse, trace
from tools.uncompiled import hopper, models, page

LAYERS, TOKENS = 4, 5
_reports: dict[str, Report] = {}


class _Enough(BaseException):
    """Leaves a model after its first layers."""


def _passes_only(piece: Any, inputs: Any, config_patches: dict[str, Any]) -> Any:
    """On fake CPU tensors, since Inductor's matcher skips those on the meta device."""
    for x in pytree.tree_leaves(inputs):
        if isinstance(x, torch.Tensor):
            x.fake_device = torch.device("cpu")  # type: ignore[attr-defined]
    for node in piece.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    piece.recompile()
    passes_only(piece, inputs, config_patches, config_patches[POST_PASS])
    return lambda *args: None


def _rewrite(layer: Any, call: Call) -> Report:
    with hopper.as_on_cuda():
        call.signature()
        traced = trace(layer, call)
        kind = repr(rehearse(layer, call, traced, None).lines)
    if kind not in _reports:
        try:
            with mock.patch.object(compiling, "compile_fx", _passes_only):
                _reports[kind] = compiling.compile_layer(traced, VllmPass(force=True), {})[1]
        except Exception as error:
            raise Declined(f"compiling it raised {in_words(error)}") from error
    return _reports[kind]


def _warm_up(engine: Any, model: Any, calls: dict[Any, list[Call]]) -> None:
    """Run the first layers as vLLM's profiling does, and note how each is called."""

    def note(layer: Any, call: Call) -> None:
        if layer not in calls and len(calls) == LAYERS:
            raise _Enough
        calls.setdefault(layer, []).append(call)

    ids = torch.zeros(TOKENS, dtype=torch.int32, device="meta")
    with (
        hopper.as_on_cuda(),
        hopper.without_kernels(),
        noting([*dict.fromkeys(decoder_layers(model, engine))], note),
        contextlib.suppress(_Enough),
    ):
        model(input_ids=ids, positions=ids.long(), intermediate_tensors=None)


def _in_words(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if "vllm" in Path(each.filename).parts] or frames)[-1]
    return f"{in_words(error)} [{Path(frame.filename).name}:{frame.lineno}]"


def _outcome(name: str, folder: Path, total: Report) -> tuple[str, str]:
    try:
        engine, model = models.build(name, folder)
    except Exception as error:
        return "does not build", _in_words(error)
    calls: dict[Any, list[Call]] = {}
    stops, failure = [], ""
    with config.set_current_vllm_config(engine), set_forward_context(None, engine), torch.no_grad():
        try:
            _warm_up(engine, model, calls)
        except Exception as error:
            failure = _in_words(error)
        for layer, of_layer in calls.items():
            try:
                for call in of_layer:
                    total.counts.update(_rewrite(layer, call).counts)
            except Declined as stop:
                stops.append(stop.reason + f" [{stop.source}]" * bool(stop.source))
    if not calls:
        return "does not run", failure or "no decoder layer's forward is called"
    result = f"traced {len(calls) - len(stops)} of {len(calls)}"
    if failure and len(calls) < LAYERS:
        stops.append(f"the tool got no further: {failure}")
    return result, "; ".join(dict.fromkeys(stops))


def row_for(name: str, folder: Path) -> dict[str, Any]:
    result, stop = _outcome(name, folder, total := Report())
    fused = str(total).removeprefix("fused: ") if total.counts else ""
    stop = re.sub(r" \(?(/|http)\S+", "", stop)
    return {"architecture": name, "result": result, "fused": fused, "stop": stop}


def main(folder: Path, names: list[str]) -> None:
    torch.set_default_dtype(torch.bfloat16)
    known = models.architectures()
    if unknown := set(names) - set(known):
        sys.exit(f"not among the architectures that vLLM leaves uncompiled: {', '.join(unknown)}")
    for name in names or known:
        page.store(row := row_for(name, folder))
        print(row, flush=True)
