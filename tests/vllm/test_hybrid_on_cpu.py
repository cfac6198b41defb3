"""Hybrid models with cached prefixes, in real vLLM on the CPU."""

import pytest
import torch

from fusion_passes.testing.accuracy import assert_accurate
from tests.families import in_float64, tiny_model
from tests.vllm.runs import ON_CPU, start
from tests.vllm.test_uncompiled_on_cpu import qwen3_5

pytestmark = [
    pytest.mark.slow,
    pytest.mark.newest,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU has tests of its own"),
]
BLOCK = 64
MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
MAMBA2 |= {"chunk_size": 32, "head_dim": 32, "layers_block_type": ["mamba", "attention"]}


def summary_with_cached_prefixes(model, folder, environment, compilation, stand_ins):
    """The first two requests decode into their second block. The others start from a first one."""
    model.save_pretrained(folder)
    shared = [3 + i % 50 for i in range(BLOCK + 2)]
    prompts = [shared[: BLOCK - 2][::-1], shared, [*shared, 7, 8], [*shared, 9]]
    options = {**ON_CPU, "max_model_len": 2 * BLOCK, "max_num_batched_tokens": 4 * BLOCK}
    options |= {"dtype": "float16", "enable_prefix_caching": True}
    options["compilation_config"] = {"custom_passes": ["linear_attention"], **compilation}
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    run = start(folder, "job", environment, prompts, 5, options, stand_ins=stand_ins)()
    assert run.counters["cached_tokens"] == 2 * BLOCK
    exact = run.rescored_by(in_float64(model))
    assert_accurate(run.logprobs(), run.rescored_by(model).float(), exact, model.dtype)
    return run.summary


def test_nemotron_h(tmp_path, environment):
    model = tiny_model("nemotron_h", 2, torch.float16, **MAMBA2, max_position_embeddings=2 * BLOCK)
    model.model.layers[0].mixer.A_log.uniform_(-5, -1)  # A state then matters for many steps.
    summary = summary_with_cached_prefixes(model, tmp_path, environment, {}, ["mamba2_prefills"])
    assert summary.startswith("fused: linear_attention x2; ")  # The mixer and its norm.


def test_qwen3_5(tmp_path, environment):
    layers = ["linear_attention", "full_attention"]
    model = qwen3_5("qwen3_5_text", layers, max_position_embeddings=2 * BLOCK)
    model.model.layers[0].linear_attn.A_log.uniform_(-5, -1)
    environment["FUSION_TEST_CAPTURES"] = "2"
    stand_ins = ["qwen3_5_as_on_cuda", "gated_delta_rule"]
    summary = summary_with_cached_prefixes(model, tmp_path, environment, {"mode": 0}, stand_ins)
    assert summary.startswith("fused: linear_attention x2; ")
