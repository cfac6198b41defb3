"""SmolLM2-135M-Instruct, whose residual stream has activations in the tens of thousands."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_passes.demo import MODEL
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from tests.families import in_float64
from tests.harness import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.oldest,
    pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="needs the model hub"),
]
TEXT = "A river starts as rain on high ground."


def run_module(*command):
    """In a process without the interpreter: the kernels on a GPU, and the references elsewhere."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    environment.pop("ATEN_CPU_CAPABILITY")
    return subprocess.check_output([sys.executable, "-m", *command], env=environment, text=True)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("bfloat16", "1024"), pytest.param("float8", "4096", marks=pytest.mark.long)],
)
def test_perplexity_is_within_half_a_percent(name, tokens):
    results = json.loads(run_module("tests.passes.perplexity", tokens, name).splitlines()[-1])
    fused, unfused = results[name]
    assert fused == pytest.approx(unfused, rel=0.005)


def test_the_kernels_do_not_overflow_float16():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float16).to(DEVICE)
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(DEVICE)
    backend = RecordingBackend()
    runs = torch.compile(model, backend=backend), model, in_float64(model)
    assert_accurate(*(forward(ids, use_cache=False).logits for forward in runs))
    assert backend.report.counts["fused_linear"] == 121


def test_the_demo():
    output = run_module("fusion_passes.demo")
    assert "fused: qk_norm_rope x30, rope_kv_cache x30" in output
    assert "sampling x1, generate x1" in output and "skipped generate" not in output
    assert "Paris" in output.splitlines()[-1]
