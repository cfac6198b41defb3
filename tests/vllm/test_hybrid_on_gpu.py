"""Qwen3.5 in vLLM on a GPU, from a checkpoint, with and without speculation."""

import pytest
import torch
from safetensors.torch import save_file

from tests.families import tiny_model
from tests.vllm.test_on_gpu import SIZES, assert_as_accurate_as_transformers, launch, requests
from tests.vllm.test_uncompiled_on_gpu import UNCOMPILED
from tools import models

pytestmark = pytest.mark.gpu
MIXERS = 3
_SIZES = {
    **SIZES, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 2,
    "linear_num_key_heads": 4, "linear_num_value_heads": 8, "mamba_ssm_dtype": "float32",
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "layer_types": [*["linear_attention"] * MIXERS, "full_attention"],
    "rope_parameters": models.HYBRID_SHAPES["qwen3.5-4b"]["rope_parameters"],
}  # fmt: skip
# The drafts are noise, so vLLM is told to accept some by chance: 0 to 3 of them in a step.
DRAFTS = {"method": "mtp", "num_speculative_tokens": 3, "rejection_sample_method": "synthetic"}
DRAFTS |= {"synthetic_acceptance_rates": [0.75, 0.5, 0.25]}


def saved_qwen3_5(folder):
    """The text model, and the options of its checkpoint, which has a layer for drafts too."""
    model = tiny_model("qwen3_5_text", MIXERS + 1, **_SIZES)
    for layer in model.model.layers[:MIXERS]:
        layer.linear_attn.A_log.uniform_(-5, -1)  # A state then matters for many steps.
    tensors = {"lm_head.weight": model.lm_head.weight}
    tensors |= model.model.state_dict(prefix="model.language_model.")
    tensors |= model.model.layers[-1].state_dict(prefix="mtp.layers.0.")
    for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        tensors[f"mtp.{name}.weight"] = model.model.norm.weight
    width = model.config.hidden_size
    tensors["mtp.fc.weight"] = 0.03 * torch.randn(width, 2 * width, dtype=model.dtype)
    save_file({name: x.cpu().clone() for name, x in tensors.items()}, folder / "model.safetensors")
    config, options = models.for_vllm(model.config)
    config.save_pretrained(folder)
    return model, options


@pytest.mark.parametrize("kind", ["plain", "with drafts", "uncompiled", "cached prefixes"])
def test_qwen3_5(kind, tmp_path, environment):
    speculates = kind == "with drafts"
    model, options = saved_qwen3_5(tmp_path)
    # vLLM takes a first chunk of one token for a decode, so no prompt is cut or that short.
    options |= {"max_num_batched_tokens": 16384, "kv_cache_memory_bytes": 2**30}
    prompts, new_tokens = requests()
    given = [prompt * 2 if len(prompt) == 1 else prompt for prompt in prompts], new_tokens
    if kind == "cached prefixes":
        # A block has 272 tokens. Some prompts share the first, and some decodes leave it.
        options |= {"enable_prefix_caching": True, "max_model_len": 768}
        given = [[*range(1, 251), *prompt] for prompt in prompts], new_tokens
    if speculates:
        options |= {"speculative_config": DRAFTS, "disable_log_stats": False}
    job = {"stand_ins": ["one_launch_setting"]}
    passes = {"custom_passes": ["all"], **(UNCOMPILED if kind == "uncompiled" else {})}
    run = launch(tmp_path, "job", environment, passes, job, forced=True, given=given, **options)()
    assert_as_accurate_as_transformers(run, model)
    assert f"linear_attention x{MIXERS}: a delta net's prefills" in run.summary  # Not its decodes.
    assert "rope_kv_cache x" in run.summary.partition(";")[0]
    assert "skipped layer" not in run.summary and "stay with Inductor" not in run.summary
    assert (run.counters["cached_tokens"] > 0) == (kind == "cached prefixes")
    if speculates:
        share = run.counters["num_accepted_tokens"] / run.counters["num_draft_tokens"]
        assert 0.4 < share < 0.6
