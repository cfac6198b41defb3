"""Hybrid models with cached prefixes or drafts, in real vLLM on the CPU."""

import pytest
import torch

from fusion_passes.testing.accuracy import assert_accurate
from tests.families import in_float64, tiny_model
from tests.vllm.runs import ON_CPU, start
from tests.vllm.test_mamba2_on_gpu import DRAFTS
from tests.vllm.test_uncompiled_on_cpu import qwen3_5

pytestmark = [
    pytest.mark.slow,
    pytest.mark.newest,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU has tests of its own"),
]
BLOCK = 64
_SHARED = [3 + i % 50 for i in range(BLOCK + 2)]
# The first request decodes into its second block. The last two start from the second's first block.
SHARING = [_SHARED[: BLOCK - 2][::-1], _SHARED, [*_SHARED, 7, 8], [*_SHARED, 9]]
MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
MAMBA2 |= {"chunk_size": 32, "head_dim": 32, "layers_block_type": ["mamba", "attention"]}


def agreeing_run(model, folder, environment, prompts, stand_ins, compilation=(), **options):
    model.save_pretrained(folder)
    options |= {**ON_CPU, "max_model_len": 2 * BLOCK, "max_num_batched_tokens": 4 * BLOCK}
    options |= {"dtype": "float16", "enable_prefix_caching": True}
    options["compilation_config"] = {"custom_passes": ["linear_attention"], **dict(compilation)}
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    run = start(folder, "job", environment, prompts, 5, options, stand_ins=stand_ins)()
    exact = run.rescored_by(in_float64(model))
    assert_accurate(run.logprobs(), run.rescored_by(model).float(), exact, model.dtype)
    assert run.summary.startswith("fused: linear_attention x2; ")  # The mixer and its norm.
    return run


def nemotron_h():
    model = tiny_model("nemotron_h", 2, torch.float16, **MAMBA2, max_position_embeddings=2 * BLOCK)
    model.model.layers[0].mixer.A_log.uniform_(-5, -1)  # A state then matters for many steps.
    return model


def test_nemotron_h_with_cached_prefixes(tmp_path, environment):
    run = agreeing_run(nemotron_h(), tmp_path, environment, SHARING, ["mamba2_prefills"])
    assert run.counters["cached_tokens"] == 2 * BLOCK


@pytest.mark.long
def test_nemotron_h_with_drafts(tmp_path, environment):
    given = nemotron_h(), tmp_path, environment, [[3, 4, 5, 3, 4, 6, 3], SHARING[0]]
    run = agreeing_run(
        *given, ["mamba2_prefills"], speculative_config=DRAFTS, disable_log_stats=False
    )
    assert run.counters["num_draft_tokens"] > run.counters["num_accepted_tokens"] > 0


def test_qwen3_5_with_cached_prefixes(tmp_path, environment):
    layers = ["linear_attention", "full_attention"]
    model = qwen3_5("qwen3_5_text", layers, max_position_embeddings=2 * BLOCK)
    model.model.layers[0].linear_attn.A_log.uniform_(-5, -1)
    environment["FUSION_TEST_CAPTURES"] = "2"
    stand_ins = ["qwen3_5_as_on_cuda", "gated_delta_rule"]
    run = agreeing_run(model, tmp_path, environment, SHARING, stand_ins, {"mode": 0})
    assert run.counters["cached_tokens"] == 2 * BLOCK
