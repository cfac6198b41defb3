"""DeepSeek-V2 in real vLLM on the CPU. Its prompts are short enough to count as decodes."""

from pathlib import Path

import pytest
import torch

from fusion_passes.vllm import releases
from tests.families import tiny_model
from tests.snapshot import assert_snapshot
from tests.vllm.test_on_cpu import assert_agrees, generate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU has tests of its own"),
]


def test_deepseek_on_our_backend(tmp_path, environment):
    model = tiny_model("deepseek_v2", 2, torch.float16, max_position_embeddings=64, q_lora_rank=24)
    model.save_pretrained(tmp_path)
    environment["FUSION_TEST_SNAPSHOTS"] = str(snapshots := tmp_path / "snapshots")
    run = generate(tmp_path, environment, {"custom_passes": ["all"]}, attention_backend="CUSTOM")
    assert_agrees(run, model)
    assert run.summary == "fused: add_rms_norm x4, gated_activation x2, fused_linear x10, mla x6"
    assert "leaves the write" not in run.log
    name = f"deepseek_v2_{releases.installed().rpartition('.')[0]}.txt"
    assert_snapshot(Path(__file__).with_name("snapshots") / name, snapshots.read_text())
