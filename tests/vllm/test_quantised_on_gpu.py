"""vLLM on a GPU with a checkpoint in each quantised format."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.families import tiny_model
from tests.vllm import cut_down
from tests.vllm.test_on_gpu import LAYERS, SIZES, assert_as_accurate_as_transformers, launch
from tools import checkpoints

pytestmark = pytest.mark.gpu
ITS_FUSIONS = {"custom_ops": ["all"]}
NO_FUSIONS = {"pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}}
IN_ATTENTION = {"pass_config": {"fuse_attn_quant": True}, "use_inductor_graph_partition": True}
FEW_GRAPHS = {"cudagraph_capture_sizes": [1, 2, 16]}
SETTINGS = {
    "FP8": [{}, ITS_FUSIONS],
    "block FP8": [FEW_GRAPHS, NO_FUSIONS],
    "W8A8 FP8": [{}],
    "W8A8 FP8 static": [ITS_FUSIONS, IN_ATTENTION],
    "W8A8 INT8": [{}],
    "W8A8 INT8 static": [{}],
}


@pytest.mark.parametrize("name", SETTINGS)
def test_8_bits_against_stock_vllm(name, tmp_path, environment):
    model = tiny_model("qwen3", LAYERS, **SIZES)
    options = checkpoints.save(model, tmp_path, name, torch.randint(1024, (8, 64), device="cuda"))
    waits = [launch(tmp_path, "stock", environment, {}, enforce_eager=True, **options)]
    for index, compilation in enumerate(SETTINGS[name]):
        backend = {"attention_backend": "CUSTOM"} if compilation is IN_ATTENTION else {}
        compilation = {"custom_passes": ["all"], **compilation}
        waits.append(
            launch(tmp_path, f"fused{index}", environment, compilation, **options, **backend)
        )
    stock, *others = (wait() for wait in waits)
    allowed = stock.error(model)
    for fused in others:
        error = fused.error(model)
        print(f"{name}: {fused.summary}\nrelative error: {error:.5f} fused, {allowed:.5f} stock")
        # Both errors are the quantiser's. A smaller one would mean that we had skipped it.
        assert error == pytest.approx(allowed, rel=0.1)
        assert f"norm_quant x{2 * LAYERS}" in fused.summary
        assert f"quant_matmul x{4 * LAYERS}" in fused.summary


def assert_4_bits_are_fused(model, name, kernel, folder, environment, given=None):
    """The judge is transformers, on exactly the weights that the checkpoint stands for."""
    checkpoints.save(model, folder, name)
    compilation = {"custom_passes": ["all"], **FEW_GRAPHS}
    run = launch(folder, "job", environment, compilation, forced=True, given=given)()
    assert_as_accurate_as_transformers(run, model)
    assert f"Using {kernel}" in run.log
    assert f"quant_matmul x{4 * model.config.num_hidden_layers}" in run.summary.partition(";")[0]


@pytest.mark.parametrize("name", ["AWQ", "GPTQ", "GPTQ act-order", "W4A16", "NVFP4", "MXFP4"])
def test_4_bits(name, tmp_path, environment):
    kernel = "Marlin" if "FP4" in name else "Machete"
    assert_4_bits_are_fused(
        tiny_model("qwen3", LAYERS, **SIZES), name, kernel, tmp_path, environment
    )


def test_gpt_oss_with_4_bit_experts(tmp_path, environment):
    """Each token takes all experts, so that no near tie changes the choice.

    Large batches are vLLM's, and read the scales that the start-up check has given back.
    """
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 1024}
    model = tiny_model("gpt_oss", 2, **SIZES | experts | {"head_dim": 64, "sliding_window": 128})
    checkpoints.save(model, tmp_path, "MXFP4 experts")
    run = launch(tmp_path, "job", environment, {"custom_passes": ["all"], **FEW_GRAPHS})()
    assert_as_accurate_as_transformers(run, model)
    assert "moe x" in run.summary.partition(";")[0] and "random weights" not in run.summary


def test_real_weights_in_4_bits(tmp_path, environment):
    if not (folder := os.environ.get(cut_down.VARIABLE)):
        if os.environ.get("HF_HUB_OFFLINE") == "1":
            pytest.skip(f"needs the model hub, or {cut_down.VARIABLE}")
        cut_down.save(folder := tmp_path / "source")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    text = json.loads(Path(folder, cut_down.TEXT).read_text())
    prompts = [text[:length] for length in range(2, 400, 4)]
    given = prompts, [2 + 7 * index % 59 for index in range(len(prompts))]
    assert_4_bits_are_fused(model, "W4A16 by 32", "Marlin", tmp_path, environment, given)
