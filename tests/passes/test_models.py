"""Unmodified transformers models: site counts, snapshots and accuracy."""

from pathlib import Path

import pytest
import torch

import fusion_passes
from tests.families import FAMILIES, VOCABULARY, in_float64, run_steps, tiny_model
from tests.harness import DEVICE, POINTWISE, Interpreting
from tests.snapshot import assert_snapshot, snapshot
from tools.accuracy import assert_accurate

SNAPSHOTS = Path(__file__).with_name("snapshots")
QUICK = ("qwen3", "phi3")
each_family = pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)


def expected_counts(family, layers, linears=True):
    counts = {
        "qk_norm_rope": layers,
        "rope_kv_cache": layers,
        "add_rms_norm": 1 if family == "olmo2" else 2 * layers,  # OLMo 2 norms, then adds.
        "gated_activation": layers,
    }
    if linears:
        # qkv, out, gate and up, down, and the head. The experts are no linear layers; a router is.
        per_layer = 3 if family == "qwen3_moe" else 4
        counts["fused_linear"] = per_layer * layers + (family != "qwen3_vl_text")
    return counts


def check_model(model, backend, batch, lengths, **options):
    ids = torch.randint(VOCABULARY, (batch, sum(lengths)), device=DEVICE)
    exact = in_float64(model)
    assert_accurate(
        run_steps(torch.compile(model, backend=backend, **options), model, ids, lengths),
        run_steps(model, model, ids, lengths),
        run_steps(exact, exact, ids, lengths),
    )
    assert not backend.report.skipped, str(backend.report)


def times(counts, graphs):
    return {name: count * graphs for name, count in counts.items()}


@each_family
def test_prefill_and_decode_at_static_shapes(family):
    backend = Interpreting()
    check_model(tiny_model(family), backend, 1, (5, 1), dynamic=False, fullgraph=True)
    assert backend.report.counts == times(expected_counts(family, 2), graphs=2)
    assert_snapshot(SNAPSHOTS / f"{family}_decode.txt", snapshot(backend.after[1].graph))


@each_family
def test_prefill_and_decode_at_dynamic_shapes(family):
    backend = Interpreting(POINTWISE)
    check_model(tiny_model(family, layers=1), backend, 3, (7, 1), dynamic=True, fullgraph=True)
    assert backend.report.counts == times(expected_counts(family, 1, linears=False), graphs=2)
    assert_snapshot(SNAPSHOTS / f"{family}_dynamic_prefill.txt", snapshot(backend.after[0].graph))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "dynamic"),
    [
        ("qwen3", torch.bfloat16, True),
        ("glm4", torch.float16, False),
        ("gemma3_text", torch.float32, False),
        *(pytest.param(f, torch.bfloat16, False, marks=pytest.mark.gpu) for f in FAMILIES),
    ],
)
def test_through_inductors_code_generation(family, dtype, dynamic):
    backend = fusion_passes.backend(force=True)
    check_model(tiny_model(family, dtype=dtype), backend, 2, (5, 1), dynamic=dynamic)
    assert backend.report.counts == times(expected_counts(family, 2), graphs=2)
