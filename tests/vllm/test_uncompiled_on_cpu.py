"""The passes on models that vLLM does not compile, in real vLLM on the CPU.

`host/cpu_host_graphs.py` stands in for CUDA graphs, and PyTorch for a delta net's prefill.
"""

import subprocess
import sys

import pytest
import torch

from fusion_passes.testing.accuracy import assert_accurate
from tests.families import in_float64, tiny_model
from tests.vllm.runs import ON_CPU, start

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU has tests of its own"),
]
PROMPTS, NEW_TOKENS = [[3, 4, 5], [9, 8, 7, 6, 20, 21]], 4
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
QWEN3_5 = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
QWEN3_5 |= {"linear_num_value_heads": 4}
QWEN3_5 |= {"rope_parameters": ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
PREFILLS = (
    "skipped linear_attention x1: "
    "a delta net's prefills and mixed batches keep vLLM's chunked kernels"
)


def fused_in_decodes(folder, environment, model, **compilation):
    """The summary, once the tokens and their scores have been found to be transformers'."""
    model.save_pretrained(folder)
    environment |= {"FUSION_TEST_CAPTURES": "2", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    compilation |= {"custom_passes": ["all"], "custom_overrides": ["rms_norm"]}
    options = {**ON_CPU, "dtype": "float16", "compilation_config": compilation}
    stand_ins = ["qwen3_5_as_on_cuda", "gated_delta_rule"]
    run = start(folder, "job", environment, PROMPTS, NEW_TOKENS, options, stand_ins=stand_ins)()
    assert run.log.count("replaying the graph for 2 tokens") == NEW_TOKENS - 1
    assert run.overrides == "replaced: rms_norm"
    for prompt, result in zip(PROMPTS, run.results, strict=True):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        assert result["tokens"] == ids[0, -NEW_TOKENS:].tolist()
    exact = run.rescored_by(in_float64(model))
    assert_accurate(run.logprobs(), run.rescored_by(model).float(), exact, model.dtype)
    return run.summary


def qwen3_5(family, layer_types, **changes):
    sizes = {"head_dim": 32, "max_position_embeddings": 64, **QWEN3_5, **changes}
    return tiny_model(family, len(layer_types), torch.float16, layer_types=layer_types, **sizes)


@pytest.mark.newest
def test_qwen3_5(tmp_path, environment):
    model = qwen3_5("qwen3_5_text", ["linear_attention", "full_attention", "full_attention"])
    assert fused_in_decodes(tmp_path, environment, model, mode=0) == (
        "fused: qk_norm_rope x2, rope_kv_cache x2, add_rms_norm x5, gated_activation x5, "
        "fused_linear x12, attention x2, linear_attention x2; " + PREFILLS
    )


@pytest.mark.newest
def test_a_mixture(tmp_path, environment):
    """Compilation is on, but the model has no decorator."""
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"shared_expert_intermediate_size": 32}
    model = qwen3_5("qwen3_5_moe_text", ["full_attention", "linear_attention"], **sizes)
    assert fused_in_decodes(tmp_path, environment, model, mode=3) == (
        "fused: qk_norm_rope x1, rope_kv_cache x1, add_rms_norm x3, gated_activation x1, "
        "fused_linear x4, attention x1, linear_attention x2, moe x6; " + PREFILLS
    )


@pytest.mark.oldest
def test_layers_without_an_engine(environment):
    command = [sys.executable, "-m", "tests.vllm.layers"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("all agree\n"), done.stderr[-4000:]


def test_what_a_trace_or_its_check_could_miss(environment):
    command = [sys.executable, "-m", "tests.vllm.layer_faults"]
    environment["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"  # Without it, 0.26 marks no function.
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("all agree\n"), done.stderr[-4000:]
