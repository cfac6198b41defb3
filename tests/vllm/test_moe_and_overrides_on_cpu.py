"""A mixture of experts in real vLLM on the CPU: compiled with the passes, and eager."""

import pytest
import torch

from tests.families import tiny_model
from tests.vllm.test_on_cpu import assert_agrees, generate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU has tests of its own"),
]


def saved_model(folder, **changes):
    sizes = {"head_dim": 32, "max_position_embeddings": 64, "num_experts": 8, **changes}
    model = tiny_model("qwen3_moe", 2, torch.float16, norm_topk_prob=True, **sizes)
    model.save_pretrained(folder)
    return model


def test_the_moe_pass(tmp_path, environment):
    model = saved_model(tmp_path)
    run = generate(tmp_path, environment, {"custom_passes": ["all"]})
    assert_agrees(run, model)
    assert run.summary.endswith("add_rms_norm x4, fused_linear x4, attention x2, moe x6")


def test_overrides_reach_a_spawned_eager_worker(tmp_path, environment):
    model = saved_model(tmp_path, mlp_only_layers=[0])
    environment["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    run = generate(tmp_path, environment, {"custom_overrides": ["all"]}, enforce_eager=True)
    assert_agrees(run, model)
    assert run.overrides.startswith("replaced: rms_norm, add_rms_norm, rotary_embedding, silu_and")
    assert "attention x2" in run.overrides and "moe x2" in run.overrides
    assert "left" not in run.overrides
