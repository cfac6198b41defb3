"""Unmodified DeepSeek-V3 and MiniMax from transformers."""

import copy

import pytest
import torch

import fusion_passes
from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend, assert_snapshot, snapshot
from fusion_passes.testing.accuracy import assert_accurate
from tests.families import DEEPSEEK, VOCABULARY, in_float64, run_steps, tiny_model
from tests.harness import DEVICE
from tests.passes.test_models import SNAPSHOTS

pytestmark = pytest.mark.slow
ops = torch.ops.fusion


def check(model, backend, lengths, batch=2, static=True, dynamic=False):
    ids = torch.randint(VOCABULARY, (batch, sum(lengths)), device=DEVICE)
    compiled, exact = torch.compile(model, backend=backend, dynamic=dynamic), in_float64(model)
    runs = ((compiled, model), (model, model), (exact, exact))
    assert_accurate(*(run_steps(*run, ids, lengths, static=static) for run in runs))
    assert not [skip for skip in backend.report.skipped if "raised" in skip.reason]
    return backend


def test_deepseek_with_a_static_cache():
    backend = check(tiny_model("deepseek_v3"), RecordingBackend(), (5, 1))
    assert backend.report.counts["mla"] == 3 * 2 * 2 and not backend.report.skipped
    assert len(backend.calls(torch.ops.aten._foreach_add.Scalar)) == 1  # For the layers' lengths.
    assert_snapshot(SNAPSHOTS / "deepseek_v3_decode.txt", snapshot(backend.after[1].graph))


@pytest.mark.newest
@pytest.mark.parametrize(
    ("implementation", "changes", "dynamic"),
    [("sdpa", {"q_lora_rank": None}, True), ("eager", {"rope_interleave": False}, False)],
)
def test_deepseek_with_a_growing_cache(implementation, changes, dynamic):
    model = tiny_model("deepseek_v3", layers=1, **changes)
    model.set_attn_implementation(implementation)
    backend = check(model, RecordingBackend(["mla"]), (5, 1), 1, static=False, dynamic=dynamic)
    assert backend.report.counts == {"mla": 4} and backend.calls(ops.mla_attention.default)
    assert all("grows by concatenation" in reason for _, reason in backend.reasons)


@pytest.mark.oldest
def test_deepseek_on_a_left_padded_batch():
    model, backend = tiny_model("deepseek_v3", layers=1), RecordingBackend(["mla"])
    ids, exact = torch.randint(VOCABULARY, (2, 7), device=DEVICE), copy.deepcopy(model).float()
    mask = torch.arange(7, device=DEVICE) >= torch.tensor([[0], [2]], device=DEVICE)
    runs = (
        (torch.compile(model, backend=backend, dynamic=False), model),
        (model, model),
        (exact, exact),
    )
    assert_accurate(*(run_steps(*run, ids, (6, 1), mask)[mask] for run in runs))
    assert backend.report.counts == {"mla": 6}


@pytest.mark.newest
def test_by_default_a_prefill_expands_its_latents_and_a_decode_does_not():
    backend = RecordingBackend(["mla", "attention"], force=False, card=HOPPER)
    check(tiny_model("deepseek_v3", layers=1, **DEEPSEEK), backend, (17, 1), batch=1)
    prefill, decode = (module.code for module in backend.after)
    assert "fusion.attention" in prefill and "fusion.mla_attention" not in prefill
    assert "fusion.mla_attention" in decode and "fusion.attention" not in decode
    assert backend.reasons == {
        ("mla", "above 16 queries, the latents are expanded to keys and values")
    }


def minimax(**changes):
    return tiny_model("minimax", layer_types=["full_attention", "linear_attention"], **changes)


@pytest.mark.parametrize(
    ("batch", "dynamic"),
    [(1, False), pytest.param(3, True, marks=[pytest.mark.newest, pytest.mark.long])],
)
def test_minimax(batch, dynamic):
    backend = RecordingBackend(["linear_attention"], force=False, card=HOPPER)
    check(minimax(), backend, (6, 1), batch, static=False, dynamic=dynamic)
    (step,) = backend.calls(ops.lightning_step.default)
    assert step.kwargs["silu"] and backend.calls(ops.gated_rms_norm.default)
    assert backend.report.counts == {"linear_attention": 2}
    assert [skip.reason[:24] for skip in backend.report.skipped] == ["alone it saves no launch"]


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("minimax", marks=pytest.mark.long)])
def test_through_inductors_code_generation(family):
    is_latent = family == "deepseek_v3"
    model = tiny_model(family, layers=1) if is_latent else minimax()
    backend = check(model, fusion_passes.backend(force=True), (3, 1), static=is_latent)
    name, count = ("mla", 6) if is_latent else ("linear_attention", 3)
    assert backend.report.counts[name] == count
