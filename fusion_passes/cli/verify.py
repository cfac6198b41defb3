"""`fusion-passes verify`: fused against unfused against a higher precision."""

import math
from dataclasses import asdict
from typing import Any

import torch

import fusion_passes
from fusion_passes.cli.comparison import Comparison, Fault
from fusion_passes.cli.models import UNQUANTISED, Source, chosen_passes, vary_vectors
from fusion_passes.cli.outcome import Answer, Exit, columns, progress, require_host_memory


def run(options: Any) -> Answer:
    passes, source = chosen_passes(options), Source.of(options)
    on_gpu, is_real = torch.cuda.is_available(), source.has_weights and not options.random
    force, device = options.force or not on_gpu, "cuda" if on_gpu else "cpu"
    dtype = getattr(torch, options.dtype)
    if not on_gpu:  # The model, and its copy in twice the precision.
        weights = source.build("meta", dtype, options.layers).parameters()
        require_host_memory(3 * sum(weight.nbytes for weight in weights))
    progress(f"{'Loading' if is_real else 'Drawing random'} weights")
    model = source.build(device, dtype, options.layers, is_real)
    if not is_real:
        vary_vectors(model)
        _scale_matrices(model)
    progress("Running without the passes, and in a higher precision")
    with source.running_unfused():
        comparison = Comparison(model)
    backend = fusion_passes.backend(passes, force)
    progress("Compiling")
    errors = comparison.errors(backend)
    agrees = all(each.agrees for each in errors)
    fault = None if agrees else comparison.find_fault(passes, force)
    raised = sorted(
        {f"{s.pass_name}: {s.reason}" for s in backend.report.skipped if " raised " in s.reason}
    )
    is_tested = backend.report.counts.total() > 0

    exact = str(comparison.precision).removeprefix("torch.")
    rows = [[f"Error against {exact}", "fused", "unfused", "allowed"]]
    rows += [[e.step, *(f"{x:.2e}" for x in (e.fused, e.unfused, e.allowed))] for e in errors]
    lines = [str(backend.report).partition("\n")[0], columns(rows)]
    if not on_gpu:
        lines.append("No GPU: every rewrite was forced, and the kernels ran as their references.")
    lines += [UNQUANTISED] * (source.is_quantised and not is_real)
    lines += [f"FAILED, in {each}" for each in raised]
    if isinstance(fault, Fault):
        place = ", ".join(filter(None, (fault.module, fault.source, f"node {fault.node}")))
        lines.append(f"MISMATCH, from the pass {fault.pass_name} at {place}")
    elif not agrees:
        lines.append(f"MISMATCH: {fault}")
    else:
        lines.append(
            "The results agree." if is_tested else "Nothing was fused, so nothing was tested."
        )
    data = {
        "model": options.model,
        "device": device,
        "weights": "stored" if is_real else "random",
        "counts": backend.report.counts,
        "errors": [
            {
                k: v if isinstance(v, str) or math.isfinite(v) else None
                for k, v in asdict(each).items()
            }
            for each in errors
        ],
        "agrees": agrees,
        "raised": raised,
        "fault": asdict(fault) if isinstance(fault, Fault) else fault and {"reason": fault},
    }
    is_sound = agrees and is_tested and not raised
    return Answer("\n".join(lines), data, Exit.OK if is_sound else Exit.FAILED)


def _scale_matrices(model: Any) -> None:
    """Under the usual small weights, attention is nearly uniform, whatever q and k are."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, parameter.shape[-1] ** -0.5)
