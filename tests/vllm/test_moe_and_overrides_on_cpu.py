"""A mixture of experts in real vLLM on the CPU: compiled with the passes, and eager."""

import pytest
import torch

from tests.families import DEEPSEEK, tiny_model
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


@pytest.mark.oldest
def test_groups_a_bias_and_shared_experts(tmp_path, environment):
    sizes = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
    sizes |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "initializer_range": 0.06}
    model = tiny_model(
        "deepseek_v3", 1, torch.float16, **DEEPSEEK, **sizes, max_position_embeddings=64
    )
    model.model.layers[0].mlp.gate.e_score_correction_bias.normal_(0, 0.2)
    model.save_pretrained(tmp_path)
    run = generate(tmp_path, environment, {"custom_passes": ["moe"]}, attention_backend="CUSTOM")
    assert_agrees(run, model)
    assert run.summary.startswith("fused: moe x3")


@pytest.mark.newest
def test_gpt_oss_whose_experts_are_a_subclass(tmp_path, environment):
    sizes = {
        "num_local_experts": 8,
        "head_dim": 32,
        "max_position_embeddings": 64,
        "intermediate_size": 64,
    }
    model = tiny_model("gpt_oss", 1, torch.float16, **sizes)
    for bias in (
        model.model.layers[0].mlp.experts.gate_up_proj_bias,
        model.model.layers[0].mlp.experts.down_proj_bias,
    ):
        bias.normal_(0, 0.2)
    model.save_pretrained(tmp_path)
    run = generate(tmp_path, environment, {"custom_overrides": ["moe"]}, enforce_eager=True)
    assert_agrees(run, model)
    assert run.overrides == "replaced: moe x2"


@pytest.mark.newest
def test_the_moe_pass(tmp_path, environment):
    """On Hopper's default backend, which pads these experts to 96 rows and repacks them."""
    model = saved_model(tmp_path, moe_intermediate_size=80)
    run = generate(tmp_path, environment, {"custom_passes": ["all"]})
    assert_agrees(run, model)
    assert "FlashInferCuteDSLSm90Experts" in run.log
    assert run.summary.endswith("add_rms_norm x4, fused_linear x4, attention x2, moe x6")


@pytest.mark.long
@pytest.mark.oldest
def test_overrides_reach_a_spawned_eager_worker(tmp_path, environment):
    model = saved_model(tmp_path, mlp_only_layers=[0])
    environment["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    run = generate(tmp_path, environment, {"custom_overrides": ["all"]}, enforce_eager=True)
    assert_agrees(run, model)
    assert run.overrides.startswith("replaced: rms_norm, add_rms_norm, rotary_embedding, silu_and")
    assert "attention x2" in run.overrides and "moe x2" in run.overrides
    assert "left" not in run.overrides
