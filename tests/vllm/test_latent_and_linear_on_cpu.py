"""DeepSeek-V2 and Bailing in real vLLM on the CPU. Latent attention takes prompts as decodes."""

import pytest
import torch

from tests.families import DEEPSEEK, tiny_model
from tests.vllm import unported
from tests.vllm.runs import ON_CPU
from tests.vllm.test_on_cpu import PROMPTS, assert_agrees, assert_graphs, generate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU has tests of its own"),
]


@pytest.mark.newest
def test_deepseek_on_our_backend(tmp_path, environment):
    sizes = {
        **DEEPSEEK,
        "max_position_embeddings": 64,
        "q_lora_rank": 24,
        "initializer_range": 0.06,
    }
    model = tiny_model("deepseek_v2", 2, torch.float16, **sizes)
    model.save_pretrained(tmp_path)
    environment["FUSION_TEST_SNAPSHOTS"] = str(snapshots := tmp_path / "snapshots")
    run = generate(tmp_path, environment, {"custom_passes": ["all"]}, attention_backend="CUSTOM")
    assert_agrees(run, model)
    assert run.summary == "fused: add_rms_norm x4, gated_activation x2, fused_linear x10, mla x6"
    assert "leaves the write" not in run.log
    assert_graphs("deepseek_v2", snapshots)


@pytest.mark.long
@pytest.mark.newest  # 0.26's own prefill is no judge: it decays the state once too little.
def test_bailing(tmp_path, environment):
    unported.save_bailing(tmp_path, 2)
    options = {**ON_CPU, "dtype": "float16", "attention_backend": "CUSTOM"}
    stock, fused = unported.start_sides(tmp_path, environment, PROMPTS, 3, options)()
    unported.assert_same_until_they_part(stock, fused, torch.float16)
    assert fused.summary.endswith("mla x3, linear_attention x1")
