"""`fusion-passes bench`: a decode step's GPU time, beside the baseline and the memory floor."""

import contextlib
import functools
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fusion_passes
from fusion_passes.cli import plot
from fusion_passes.cli.models import (
    UNQUANTISED,
    Requests,
    Source,
    chosen_passes,
    experts_of,
    random_ids,
    with_depth,
)
from fusion_passes.cli.outcome import (
    Answer,
    Exit,
    Failure,
    cause_of,
    columns,
    progress,
    require_gpu,
    require_writable,
)
from fusion_passes.cli.ranks import Rank
from fusion_passes.compile.dry_run import compile_afresh
from fusion_passes.timing import capture, copy_bandwidth, gpu_time

_SAMPLES = 21
_PIECE = 512


def run(options: Any) -> Answer:
    plot.check_format(options.plot)
    require_writable(options.plot)
    chosen_passes(options)
    source, batches = Source.of(options), sorted({*options.batch})
    if options.tp > 1:
        if options.host == "vllm":  # Its models work out a head's size, which a rank must keep.
            raise Failure("--tp times one rank's shapes only with --host transformers")
        Rank(source, options.tp, getattr(torch, options.dtype))
    require_gpu("bench")
    model = source.build("meta", getattr(torch, options.dtype), options.layers)
    bandwidth, card = copy_bandwidth(), torch.cuda.get_device_name()
    torch.cuda.empty_cache()
    measure = _in_vllm if options.host == "vllm" else _in_transformers
    # vLLM applies a checkpoint's quantisation, so it reads other bytes than `model` has.
    has_floor = not (source.is_quantised and options.host == "vllm")
    rows = [
        {
            "batch": batch,
            "baseline_us": theirs,
            "fused_us": ours,
            "gain": theirs / ours,
            "share_of_floor": weight_bytes(model, batch) / bandwidth / ours if has_floor else None,
        }
        for batch, theirs, ours in zip(batches, *measure(source, batches, options), strict=True)
    ]

    baseline = "vLLM's default" if options.host == "vllm" else "Inductor"
    table = [["Batch", f"{baseline}, us", "Fused, us", "Gain", "Floor"]]
    for row in rows:
        batch, theirs, ours, gain, share = row.values()
        floor = f"{share:.0%}" if has_floor else "unknown"
        table.append([str(batch), f"{theirs:.0f}", f"{ours:.0f}", f"{gain:.2f}x", floor])
    lines = [f"{options.model}: a decode step after {options.context} tokens, on {card}"]
    lines += [columns(table), "Floor: reading the weights once, as a share of the fused time."]
    if options.tp > 1:
        lines.append(f"This is one of {options.tp} ranks, without the all-reduces between them.")
    lines += [UNQUANTISED] * (source.is_quantised and has_floor)
    if options.host == "transformers" and experts_of(model.config):
        lines.append(
            "The experts are batched_mm at batch 1, as in generate(), and else grouped_mm."
        )
    try:
        gains = {options.model: {f"batch {row['batch']}": row["gain"] for row in rows}}
        plot.draw(options.plot, {f"GPU time against {baseline}, {card}": gains})
        lines.append(f"Plot: {options.plot}")
    except (ImportError, OSError) as error:  # The figures must not be lost for it.
        lines.append(f"No plot: {error}")
    data = {"model": options.model, "host": options.host, "card": card, "rows": rows}
    return Answer("\n".join(lines), {**data, "tp": options.tp})


def weight_bytes(model: Any, batch: int) -> float:
    """What a step must read: no table that is only looked up, and only the experts in use."""
    chosen, total = experts_of(model.config) or (0, 0)
    head = getattr(model.get_output_embeddings(), "weight", None)
    tables = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    size = 0.0
    for weight in model.parameters():
        if weight is head or id(weight) not in tables:
            is_by_expert = weight.dim() == 3 and len(weight) == total
            size += weight.nbytes * (1 - (1 - chosen / total) ** batch if is_by_expert else 1)
    return size


def _in_transformers(source: Source, batches: list[int], options: Any) -> list[list[float]]:
    model = source.build("cuda", getattr(torch, options.dtype), options.layers)
    if Requests(model, 1).cache is None:
        raise Failure(f"{source.name} has no static cache in transformers; try --host vllm")
    with source.running_unfused(), torch.no_grad():
        Requests(model, 2).step(model, random_ids(model, 1, 1))
    backends = "inductor", fusion_passes.backend(options.passes, options.force)
    return [[_time_step(model, each, n, options.context) for n in batches] for each in backends]


@torch.no_grad()
def _time_step(model: Any, backend: Any, batch: int, context: int) -> float:
    progress(f"Batch {batch}: compiling with {getattr(backend, '__name__', backend)}")
    step, ids = compiled_step(model, backend, batch, context), random_ids(model, batch, 1)
    for _ in range(3):  # A length that is kept in Python compiles it once more.
        step(ids)
    return step_timer(step, ids)(_SAMPLES)


def prefilled(model: Any, batch: int, context: int) -> Requests:
    requests, ids = Requests(model, context + 2 * _SAMPLES), random_ids(model, batch, context)
    _choose_experts(model, "grouped_mm")
    takes = inspect.signature(model.forward).parameters
    for piece in ids.split(_PIECE, 1):
        requests.step(model, piece, **{"logits_to_keep": 1} if "logits_to_keep" in takes else {})
    _choose_experts(model, "batched_mm" if batch == 1 else "grouped_mm")
    return requests


def compiled_step(model: Any, backend: Any, batch: int, context: int) -> Callable[[Tensor], Tensor]:
    requests = prefilled(model, batch, context)
    torch.compiler.reset()  # Or the batch size would become dynamic.
    return functools.partial(requests.step, compile_afresh(model, backend, None))


def step_timer(step: Callable[[Tensor], Tensor], ids: Tensor) -> Callable[[int], float]:
    """It takes a number of samples. The cache has room for about twice the usual number."""
    graph = capture(lambda: step(ids))
    return lambda samples: gpu_time(graph.replay, samples).us


def _choose_experts(model: Any, implementation: str) -> None:
    if getattr(model.config, "_experts_implementation", None) in ("grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)


@contextlib.contextmanager
def as_checkpoint(source: Source, layers: int | None) -> Iterator[str]:
    """A folder with the config of the model's first layers, and any code of its own."""
    config = with_depth(source.config, layers)
    if source.is_quantised:  # A vision-language model has it outside its language model's config.
        config.quantization_config = source.quantisation
    with tempfile.TemporaryDirectory(prefix="fusion_passes_") as folder:
        config.architectures = config.architectures or [
            type(source.build("meta", torch.bfloat16, 1)).__name__
        ]
        config.save_pretrained(folder)
        for code in Path(source.location).glob("*.py"):
            if not Path(folder, code.name).exists():
                Path(folder, code.name).symlink_to(code.resolve())
        yield folder


def _in_vllm(source: Source, batches: list[int], options: Any) -> list[list[float]]:
    """Each engine has a process of its own, which gives its memory back."""
    times = []
    with as_checkpoint(source, options.layers) as folder:
        environment = {**os.environ, **({"FUSION_PASSES_FORCE": "1"} if options.force else {})}
        for passes in (list[str](), options.passes.split(",")):
            progress(f"Starting vLLM {'with' if passes else 'without'} the passes")
            job = {"model": folder, "dtype": options.dtype, "trust_remote_code": source.trusted}
            given = json.dumps([job, passes, batches, options.context, f"{folder}/times"])
            command = [sys.executable, "-m", "fusion_passes.cli.bench_engine", given]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                if options.traceback:
                    progress(done.stdout + done.stderr)
                raise Failure(f"vLLM failed: {cause_of(done)}", Exit.UNAVAILABLE)
            times.append(json.loads(Path(folder, "times").read_text()))
    return times
