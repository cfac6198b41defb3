"""Checks that need vLLM's ops but no engine. Importing vLLM changes torch, so each is a program."""

import importlib.metadata
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    ["custom_ops", "paged_write", "attention", "quant_ops", "overrides", "experts", "contracts"],
)
def test_program(program, environment):
    command = [sys.executable, "-m", f"tests.vllm.{program}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("all agree\n"), done.stderr[-4000:]


@pytest.mark.slow
def test_gated_attention(environment):
    test_program("gated_attention", {**environment, "TRITON_INTERPRET": "0"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "program", ["four_bit", pytest.param("four_bit_experts", marks=pytest.mark.oldest)]
)
def test_four_bits(program, environment):
    """Without a GPU, on the op's reference. The kernel's own tests hold the two together."""
    test_program(program, {**environment, "TRITON_INTERPRET": "0"})


@pytest.mark.slow
def test_humming(environment):
    files = importlib.metadata.files("vllm") or ()
    if not any(each.match("utils/humming/moe.py") for each in files):
        pytest.skip("this release of vLLM comes with an older Humming")
    test_four_bits("on_humming", environment)
