"""Unmodified models whose RoPE has complex numbers, or runs under autocast."""

import pytest
import torch

from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from tests.families import VOCABULARY, in_float64, run_steps, tiny_model
from tests.harness import DEVICE
from tests.passes.test_latent_and_linear_models import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.oldest),
        pytest.param("qwen3", marks=pytest.mark.newest),
    ],
)
def test_under_autocast_k_stays_in_float32_for_the_cache(family):
    model, backend = tiny_model(family, 1, torch.float32), RecordingBackend(["qk_norm_rope"])
    ids, exact = torch.randint(VOCABULARY, (2, 5), device=DEVICE), in_float64(model)
    runs = (torch.compile(model, backend=backend), model), (model, model), (exact, exact)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_accurate(*(run_steps(*run, ids, (5,), static=False) for run in runs))
    (call,) = backend.calls(torch.ops.fusion.qk_norm_rope.default)
    assert (call.kwargs["out_dtype"], call.kwargs["k_dtype"]) == (torch.bfloat16, torch.float32)
    assert ("norm" in call.kwargs) == (family == "qwen3")


@pytest.mark.oldest
def test_llama4():
    model = tiny_model("llama4_text", 1, moe_layers=[], intermediate_size_mlp=96, use_qk_norm=False)
    report = check(model, RecordingBackend(), (1,)).report
    assert report.counts["rope_kv_cache"] == 1 and not report.skipped


@pytest.mark.newest
def test_deepseek_v2():
    report = check(tiny_model("deepseek_v2", 1), RecordingBackend(), (3,)).report
    assert report.counts["mla"] == 3 and not report.skipped
