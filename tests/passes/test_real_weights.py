"""SmolLM2-135M-Instruct, whose residual stream has activations in the tens of thousands."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_passes.demo import MODEL
from tests.harness import DEVICE, Interpreting

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ >= "2.12", reason="run with the older version set only"),
    pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the model hub"),
]
TEXT = (
    "A river starts as rain on high ground. The water gathers in small streams, and the streams "
    "join as they run downhill. On the plain the river slows, drops the sand that it has carried, "
    "and bends from side to side until at last it reaches the sea."
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_perplexity_is_within_half_a_percent(dtype):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(DEVICE)
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    assert 32 < ids.shape[1] <= 64  # Few enough for our kernels rather than cuBLAS.

    def perplexity(forward):
        logits = forward(ids, use_cache=False).logits[0, :-1].float()
        return torch.nn.functional.cross_entropy(logits, ids[0, 1:]).exp().item()

    backend = Interpreting()
    fused, unfused = perplexity(torch.compile(model, backend=backend)), perplexity(model)
    print(f"{dtype}: perplexity {fused:.4f} fused, {unfused:.4f} unfused")
    assert backend.report.counts["fused_linear"] == 121
    assert fused == pytest.approx(unfused, rel=0.005)


def test_the_demo():
    command = [sys.executable, "-m", "fusion_passes.demo"]
    output = subprocess.check_output(
        command, env={**os.environ, "TRITON_INTERPRET": "0"}, text=True
    )
    assert "fused: qk_norm_rope x30, rope_kv_cache x30" in output
    assert "Paris" in output.splitlines()[-1]
