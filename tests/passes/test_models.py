"""Unmodified transformers models: site counts, snapshots and accuracy."""

import copy
from pathlib import Path

import pytest
import torch

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_snapshot, snapshot
from fusion_passes.testing.accuracy import assert_accurate
from tests.families import FAMILIES, VOCABULARY, in_float64, run_steps, tiny_model
from tests.harness import DEVICE, POINTWISE

SNAPSHOTS = Path(__file__).with_name("snapshots")
QUICK = ("qwen3", "phi3")


def each_family(*marks):
    """`marks` are for the families that are not `QUICK`."""
    marks = (pytest.mark.slow, *marks)
    families = [f if f in QUICK else pytest.param(f, marks=marks) for f in FAMILIES]
    return pytest.mark.parametrize("family", families)


def expected_counts(family, layers, every_pass=True):
    counts = {
        "qk_norm_rope": layers,
        "rope_kv_cache": layers,
        "add_rms_norm": 1 if family == "olmo2" else 2 * layers,  # OLMo 2 norms, then adds.
        "gated_activation": layers,
    }
    if has_experts := family in ("qwen3_moe", "gpt_oss"):
        counts["moe"] = 3 * layers  # The router's linear layer, the routing and the experts.
        del counts["gated_activation"]
    if every_pass:
        counts["attention"] = layers
        # qkv, out, gate and up, down, and the head.
        per_layer = 2 if has_experts else 4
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


@each_family(pytest.mark.oldest)
def test_prefill_and_decode_at_static_shapes(family):
    backend = RecordingBackend()
    check_model(tiny_model(family), backend, 1, (5, 1), dynamic=False, fullgraph=True)
    assert backend.report.counts == times(expected_counts(family, 2), graphs=2)
    assert_snapshot(SNAPSHOTS / f"{family}_decode.txt", snapshot(backend.after[1].graph))


@pytest.mark.slow
@each_family(pytest.mark.newest)
def test_prefill_and_decode_at_dynamic_shapes(family):
    backend = RecordingBackend([*POINTWISE, "-attention"])  # Its masks differ between releases.
    check_model(tiny_model(family, layers=1), backend, 3, (7, 1), dynamic=True, fullgraph=True)
    assert backend.report.counts == times(expected_counts(family, 1, every_pass=False), graphs=2)
    assert_snapshot(SNAPSHOTS / f"{family}_dynamic_prefill.txt", snapshot(backend.after[0].graph))


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    ("family", "implementation", "changes"),
    [
        ("llama", "eager", {}),
        ("mistral", "sdpa", {"sliding_window": 4}),
        ("gemma3_text", "eager", {"sliding_window": 4}),
        ("gemma2", "eager", {"attn_logit_softcapping": 2.0}),
        ("gpt_oss", "eager", {"sliding_window": 4}),
    ],
)
def test_attention_on_a_left_padded_batch_and_past_the_window(family, implementation, changes):
    model = tiny_model(family, **changes)
    model.set_attn_implementation(implementation)
    # In float64, transformers' own eager attention makes NaN of the rows that are padding.
    backend, exact = RecordingBackend(["attention"]), copy.deepcopy(model).float()
    ids = torch.randint(VOCABULARY, (2, 7), device=DEVICE)
    mask = torch.arange(7, device=DEVICE) >= torch.tensor([[0], [2]], device=DEVICE)
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
    runs = ((compiled, model), (model, model), (exact, exact))
    assert_accurate(*(run_steps(*run, ids, (6, 1), mask)[mask] for run in runs))
    assert backend.report.counts == {"attention": 4} and not backend.report.skipped
    name = f"{family}_{implementation}_attention.txt"
    lines = snapshot(backend.after[1].graph).splitlines(keepends=True)
    assert_snapshot(SNAPSHOTS / name, "".join(line for line in lines if "fusion::" in line))


def test_a_model_that_returns_its_attention_weights_keeps_its_attention():
    model, backend = tiny_model("llama", layers=1), RecordingBackend(["attention"])
    model.set_attn_implementation("eager")
    ids = torch.randint(VOCABULARY, (1, 5), device=DEVICE)
    ours = torch.compile(model, backend=backend)(ids, output_attentions=True, use_cache=False)
    assert ours.attentions[0].shape == (1, 4, 5, 5) and not backend.report.counts
    assert backend.reasons == {("attention", "the graph returns the attention weights or scores")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "dynamic"),
    [
        ("qwen3", torch.bfloat16, True),
        pytest.param("glm4", torch.float16, False, marks=pytest.mark.oldest),
        pytest.param("gemma3_text", torch.float32, False, marks=pytest.mark.newest),
        *(pytest.param(f, torch.bfloat16, False, marks=pytest.mark.gpu) for f in FAMILIES),
    ],
)
def test_through_inductors_code_generation(family, dtype, dynamic):
    backend = fusion_passes.backend(force=True)
    check_model(tiny_model(family, dtype=dtype), backend, 2, (5, 1), dynamic=dynamic)
    assert backend.report.counts == times(expected_counts(family, 2), graphs=2)


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("starcoder2", {}, {"norm_centre": 3, "gated": 1}),
        ("nemotron", {}, {"norm_centre": 3, "gated": 1}),
        ("cohere", {}, {"norm_centre": 3, "out_scale": 1}),
        ("granite", {"residual_multiplier": 0.22, "logits_scaling": 8.0}, {"out_scale": 3}),
    ],
)
def test_other_families_neighbours_join_their_linear_layers(family, changes, expected):
    backend = RecordingBackend()
    check_model(tiny_model(family, 1, **changes), backend, 1, (1,), dynamic=False, fullgraph=True)
    calls = backend.calls(torch.ops.fusion.fused_linear.default)
    assert {name: sum(name in call.kwargs for call in calls) for name in expected} == expected
