"""vLLM on a GPU with a checkpoint in each 8-bit format, against stock vLLM on the same one."""

import pytest
import torch

from tests.families import tiny_model
from tests.vllm.test_on_gpu import LAYERS, SIZES, launch
from tools import checkpoints

pytestmark = pytest.mark.gpu
ITS_FUSIONS = {"custom_ops": ["all"]}
NO_FUSIONS = {"pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False}}
IN_ATTENTION = {"pass_config": {"fuse_attn_quant": True}, "use_inductor_graph_partition": True}
SETTINGS = {
    "FP8": [{}, ITS_FUSIONS],
    "block FP8": [{}, NO_FUSIONS],
    "W8A8 FP8": [{}],
    "W8A8 FP8 static": [ITS_FUSIONS, IN_ATTENTION],
    "W8A8 INT8": [{}],
    "W8A8 INT8 static": [{}],
}


@pytest.mark.parametrize("name", SETTINGS)
def test_formats(name, tmp_path, environment):
    model = tiny_model("qwen3", LAYERS, **SIZES)
    options = checkpoints.save(model, tmp_path, name, torch.randint(1024, (8, 64), device="cuda"))
    waits = [launch(tmp_path, "stock", environment, {}, **options)]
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
