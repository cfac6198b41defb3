"""vLLM on a GPU, under CUDA graphs, over 200 requests of mixed length."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file

from fusion_passes.testing.accuracy import RATIO, relative_error
from tests.families import in_float64, tiny_model
from tests.vllm.runs import start, summary_for

pytestmark = pytest.mark.gpu
LAYERS = 3
# Qwen3-0.6B's layer, so that the tuned kernels are the ones that run.
SIZES = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.03}
OPTIONS = {
    "dtype": "bfloat16",
    "max_model_len": 512,
    "max_num_seqs": 72,
    "max_num_batched_tokens": 256,  # Long prompts are prefilled in chunks.
    "kv_cache_memory_bytes": 2**29,
    "gpu_memory_utilization": 0.01,
}


def requests():
    """Half share a prefix. They end at different times, so every batch size comes up."""
    rng = random.Random(0)
    prefix = rng.choices(range(1, 1024), k=40)
    lengths = [rng.choice((1, 2, 15, 16, 17, 60, 300)) for _ in range(200)]
    prompts = [prefix * (i % 2) + rng.choices(range(1, 1024), k=n) for i, n in enumerate(lengths)]
    return prompts, [rng.randint(2, 60) for _ in prompts]


def launch(folder, name, environment, compilation, job=(), forced=False, given=None, **options):
    """`given` takes the place of `requests()`. Unless the test says so, it is all one process."""
    compilation = {"cudagraph_capture_sizes": [1, 2, 8, 16, 32, 64, 128, 256], **compilation}
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **environment}
    environment["FUSION_PASSES_FORCE"] = str(int(forced))
    options = {**OPTIONS, "compilation_config": compilation, **options}
    return start(folder, name, environment, *(given or requests()), options, **dict(job))


def saved_model(family, folder, layers=LAYERS, **changes):
    model = tiny_model(family, layers, **SIZES, **changes)
    model.save_pretrained(folder)
    return model


def assert_as_accurate_as_transformers(run, model):
    """With no allowance for the last place: on this many tokens the ratio alone must hold."""
    unfused = relative_error(run.rescored_by(model), run.rescored_by(in_float64(model)))
    error = run.error(model)
    print(f"{run.summary}\nrelative error: {error:.5f} fused, {unfused:.5f} in transformers")
    assert error <= RATIO * unfused


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_against_stock_vllm(cache_dtype, tmp_path, environment):
    model = saved_model("qwen3", tmp_path)
    environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    waits = [
        launch(tmp_path, name, environment, compilation, kv_cache_dtype=cache_dtype)
        for name, compilation in (("stock", {}), ("fused", {"custom_passes": ["all"]}))
    ]
    stock, fused = (wait() for wait in waits)
    assert "fusion-passes:" not in stock.log and not stock.loaded
    assert "leaves the write" not in fused.log
    errors = fused.error(model), stock.error(model)
    print(f"relative error of log-probabilities: {errors[0]:.5f} fused, {errors[1]:.5f} stock")
    assert errors[0] <= RATIO * errors[1]
    is_plain = cache_dtype == "auto"
    assert fused.summary.startswith(summary_for(LAYERS, forced=False, attention=is_plain))
    assert is_plain or "faster on an FP8 cache" in fused.summary


@pytest.mark.parametrize(
    ("family", "compilation", "options"),
    [
        ("llama", {"custom_ops": ["all"]}, {}),
        ("qwen3", {"custom_ops": ["all"], "cudagraph_mode": "PIECEWISE"}, {}),
        ("qwen3", {"use_inductor_graph_partition": True}, {"attention_backend": "TRITON_ATTN"}),
        ("qwen3", {}, {"model_impl": "transformers"}),
        ("qwen3", {"cudagraph_mode": "FULL"}, {}),
        ("gemma3_text", {}, {}),
        ("gemma3_text", {}, {"attention_backend": "CUSTOM"}),
    ],
    ids=[
        "custom ops",
        "piecewise",
        "graph partition",
        "transformers",
        "full",
        "sliding",
        "our backend",
    ],
)
def test_settings(family, compilation, options, tmp_path, environment):
    windows = {"sliding_window": 24, "layer_types": [*["sliding_attention"] * 2, "full_attention"]}
    model = saved_model(family, tmp_path, **(windows if family == "gemma3_text" else {}))
    run = launch(
        tmp_path, "job", environment, {"custom_passes": ["all"], **compilation}, **options
    )()
    assert_as_accurate_as_transformers(run, model)
    assert run.summary.startswith(summary_for(LAYERS, forced=False))


def test_batches_that_were_not_captured_compile_nothing(tmp_path, environment):
    model = saved_model("qwen3", tmp_path, layers=1)
    compilation = {"custom_passes": ["all"], "cudagraph_capture_sizes": [1, 2]}
    job = {"tokens_only": True}  # vLLM compiles a kernel of its own for log-probabilities.
    run = launch(tmp_path, "job", environment, compilation, job, jit_monitor_mode="error")()
    chosen = torch.tensor([token for result in run.results for token in result["tokens"]])
    scores = run.rescored_by(in_float64(model)).view(len(chosen), -1)
    assert (scores.argmax(1) == chosen).float().mean() > 0.9  # The others are near ties.
    assert run.summary.startswith(summary_for(1, forced=False))
    assert "will use mode=error" in run.log


def test_lora(tmp_path, environment):
    model, adapter, tensors = saved_model("qwen3", tmp_path), tmp_path / "adapter", {}
    targets = ["q_proj", "k_proj", "down_proj"]
    for name, layer in model.named_modules():
        if name.endswith(tuple(targets)):
            down = 0.05 * torch.randn_like(layer.weight[:8])
            up = 0.05 * torch.randn_like(layer.weight[:, :8]).contiguous()
            tensors[f"base_model.model.{name}.lora_A.weight"] = down
            tensors[f"base_model.model.{name}.lora_B.weight"] = up
            layer.register_buffer("down", down)
            layer.register_buffer("up", up)
            layer.register_forward_hook(lambda m, args, out: out + args[0] @ m.down.T @ m.up.T)
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": targets, "peft_type": "LORA"}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    job = {"lora": str(adapter)}
    run = launch(tmp_path, "job", environment, {"custom_passes": ["all"]}, job, enable_lora=True)()
    assert_as_accurate_as_transformers(run, model)
    assert f"rope_kv_cache x{LAYERS}" in run.summary


def test_a_draft_model(tmp_path, environment):
    model = saved_model("qwen3", tmp_path)
    # The model drafts for itself: unless the draft's cache is wrong, most drafts are accepted.
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    compilation = {"custom_passes": ["all"]}
    options = {
        "speculative_config": draft,
        "disable_log_stats": False,
        "max_num_batched_tokens": 512,
    }
    run = launch(tmp_path, "job", environment, compilation, **options)()
    assert_as_accurate_as_transformers(run, model)
    assert f"rope_kv_cache x{2 * LAYERS}" in run.summary
    assert f", attention x{2 * LAYERS}" in run.summary
    assert run.counters["num_accepted_tokens"] > 0.7 * run.counters["num_draft_tokens"]
