"""Real vLLM, from its CUDA wheel, generating on the CPU with our kernels in the interpreter."""

import json
from pathlib import Path

import pytest
import torch

from fusion_passes.testing import assert_snapshot
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm import releases
from tests.families import in_float64, tiny_model
from tests.vllm.runs import ON_CPU, start, summary_for
from tools.bench.server import complete, serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_gpu.py covers this machine"),
]
# The second shares a block with the first, and both are prefilled in chunks.
PROMPTS = [list(range(3, 23)), [*range(3, 20), 50]]
LAYERS = 3


def saved_model(family, folder, layers=LAYERS):
    # The interpreter cannot run vLLM's attention in bfloat16, and vLLM refuses Gemma in float16.
    dtype = torch.float32 if family == "gemma3_text" else torch.float16
    model = tiny_model(family, layers, dtype, head_dim=32, max_position_embeddings=64)
    model.save_pretrained(folder)
    return model


def generate(folder, environment, compilation, job=(), **options):
    dtype = json.loads((folder / "config.json").read_text())["dtype"]
    options = {**ON_CPU, "dtype": dtype, "compilation_config": compilation, **options}
    return start(folder, "job", environment, PROMPTS, 3, options, **dict(job))()


def assert_agrees(run, model, unfused=None):
    for prompt, result in zip(PROMPTS, run.results, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
        assert result["tokens"] == expected[0, -3:].tolist()
    exact = run.rescored_by(in_float64(model))
    baseline = run.rescored_by(model).float() if unfused is None else unfused.logprobs()
    assert_accurate(run.logprobs(), baseline, exact, model.dtype)


def assert_graphs(family, recorded):
    """0.35 must give the graphs of 0.36."""
    release = "0.26" if releases.installed().startswith("0.26") else "0.36"
    kept = Path(__file__).with_name("snapshots") / f"{family}_{release}.txt"
    assert_snapshot(kept, recorded.read_text())


@pytest.mark.parametrize(
    "family",
    [
        "qwen3",
        pytest.param("llama", marks=[pytest.mark.oldest, pytest.mark.long]),
        pytest.param("gemma3_text", marks=[pytest.mark.newest, pytest.mark.long]),
    ],
)
def test_custom_passes(family, tmp_path, environment):
    model, snapshots = saved_model(family, tmp_path), tmp_path / "snapshots"
    environment["FUSION_TEST_SNAPSHOTS"] = str(snapshots)
    compilation = {"custom_passes": ["all"]}
    run, unfused = generate(tmp_path, environment, compilation), None
    if family == "gemma3_text":
        # In float32 it shows that vLLM rounds its RoPE table otherwise than transformers does. So
        # the unfused code has to be vLLM's, which is also the case of a model that is not compiled.
        unfused = generate(tmp_path, environment, compilation, enforce_eager=True)
        assert unfused.summary.startswith("no pass ran, because enforce_eager is set; custom_over")
    assert_agrees(run, model, unfused)
    assert run.summary == summary_for(LAYERS)
    assert_graphs(family, snapshots)

    if family == "qwen3":  # Again with a warm cache, in a spawned process: no rule runs.
        snapshots.unlink()
        environment["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        warm = generate(tmp_path, environment, compilation)
        assert (warm.summary, warm.results) == (run.summary, run.results)
        assert not snapshots.exists()


@pytest.mark.oldest
def test_tensor_parallelism_our_backend_and_the_users_own_splitting_ops(tmp_path, environment):
    model = saved_model("qwen3", tmp_path, layers=1)
    cuts = ["vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"]
    compilation = {"custom_passes": ["all"], "splitting_ops": cuts}
    options = {"tensor_parallel_size": 2, "attention_backend": "CUSTOM"}
    run = generate(tmp_path, environment, compilation, **options)
    assert_agrees(run, model)
    fused, skipped = run.summary.split("; ")
    assert fused == summary_for(1, cache=False)
    assert skipped.startswith(
        "skipped rope_kv_cache x1: the graph has no cache write: splitting_ops"
    )


@pytest.mark.newest
def test_the_route_that_patches_nothing(tmp_path, environment):
    model = saved_model("llama", tmp_path, layers=1)
    environment["VLLM_PLUGINS"] = "fusion_test_host"
    compilation = {"use_inductor_graph_partition": True}
    run = generate(
        tmp_path, environment, compilation, {"unpatched": ["all"]}, model_impl="transformers"
    )
    assert_agrees(run, model)
    assert f"fusion-passes, in one graph: {summary_for(1, attention=False)}\n" in run.log


@pytest.mark.oldest
def test_vllm_serve(tmp_path, environment):
    model = saved_model("qwen3", tmp_path, layers=1)
    options = {**ON_CPU, "model": str(tmp_path), "dtype": "float16", "skip_tokenizer_init": True}
    options["compilation_config"] = {"custom_passes": ["qk_norm_rope", "rope_kv_cache"]}
    options["enable_prefix_caching"] = False
    with serving(options, environment, log := tmp_path / "log") as address:
        replies = complete(address, PROMPTS[:1] * 2, tokens=3, clients=1)
    expected = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3, do_sample=False)
    assert [reply.tokens for reply in replies] == expected[:, -3:].tolist() * 2
    assert replies[0].arrivals[-1] < replies[1].arrivals[0] and min(replies[0].gaps) > 0
    assert "fusion-passes: fused: qk_norm_rope x1, rope_kv_cache x1\n" in log.read_text()
