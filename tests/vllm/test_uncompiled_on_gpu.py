"""Traced decoder layers in real CUDA graphs. With compilation off, any model stands in."""

import pytest

from fusion_passes.testing.accuracy import RATIO
from tests.vllm.test_on_gpu import LAYERS, assert_as_accurate_as_transformers, launch, saved_model

pytestmark = pytest.mark.gpu
UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
PASSES = {**UNCOMPILED, "custom_passes": ["all"]}


def forced(folder, environment, compilation, **options):
    compilation = {"cudagraph_capture_sizes": [1, 2, 8, 16, 32, 64, 72], **compilation}
    return launch(folder, "forced", environment, compilation, forced=True, **options)()


@pytest.mark.parametrize("runner", ["0", "1"], ids=["first runner", "second runner"])
@pytest.mark.parametrize("overrides", [[], ["all"]], ids=["alone", "with overrides"])
def test_against_transformers(overrides, runner, tmp_path, environment):
    model = saved_model("qwen3", tmp_path)
    environment["VLLM_USE_V2_MODEL_RUNNER"] = runner
    fused = forced(tmp_path, environment, {**PASSES, "custom_overrides": overrides})
    assert_as_accurate_as_transformers(fused, model)
    counts = {"qk_norm_rope": LAYERS, "rope_kv_cache": LAYERS, "fused_linear": 4 * LAYERS}
    assert all(f"{name} x{count}" in fused.summary for name, count in counts.items())
    assert "skipped layer" not in fused.summary


def test_a_mixture_and_a_warm_start(tmp_path, environment):
    model = saved_model("qwen3_moe", tmp_path, moe_intermediate_size=256)
    stock = launch(tmp_path, "stock", environment, UNCOMPILED)
    cold, warm = (forced(tmp_path, environment, PASSES) for _ in range(2))
    assert max(cold.error(model), warm.error(model)) <= RATIO * stock().error(model)
    assert f"rope_kv_cache x{LAYERS}" in cold.summary and "skipped layer" not in cold.summary
    assert warm.summary == cold.summary


def test_other_weights_after_a_sleep(tmp_path, environment):
    model = saved_model("qwen3", tmp_path)
    for weight in model.parameters():
        weight.copy_(weight.flip(0))
    model.save_pretrained(later := tmp_path / "later")
    job = {"reload": str(later), "stand_ins": ["sleep_on_a_shared_gpu"]}
    fused = forced(tmp_path, environment, PASSES, job=job, enable_sleep_mode=True)
    assert_as_accurate_as_transformers(fused, model)
    assert f"fused_linear x{4 * LAYERS}" in fused.summary and "skipped layer" not in fused.summary
