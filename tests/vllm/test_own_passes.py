"""The pair of classes in `examples/vllm_style.py`, loaded by name into real vLLM."""

import os
import re

import pytest
import torch

from tests.families import tiny_model
from tests.vllm.runs import ON_CPU, start

pytestmark = pytest.mark.slow


def test_a_pass_and_a_pattern_written_as_vllms_are(tmp_path, environment, pytestconfig):
    """The pass takes the first range of token counts, and leaves the second to the pattern."""
    model = tiny_model("qwen3", 1, torch.float16, head_dim=32, max_position_embeddings=64)
    model.save_pretrained(tmp_path)
    paths = str(pytestconfig.rootpath / "examples"), environment["PYTHONPATH"]
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "VLLM_LOGGING_LEVEL": "DEBUG"}
    passes = ["vllm_style:HeadNormPass", "vllm_style:HeadNormPattern"]
    compilation = {"custom_passes": passes, "compile_ranges_endpoints": [8]}
    options = {**ON_CPU, "dtype": "float16", "compilation_config": compilation}
    if torch.cuda.is_available():
        options |= {"kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.01}
    run = start(tmp_path, "job", environment, [list(range(3, 17))], 3, options)()
    assert run.error(model) < 2e-3
    assert run.summary.startswith("fused: HeadNormPass x2")
    graphs = re.findall(r"in one graph: fused: (Head.*)", run.log)
    assert graphs == ["HeadNormPass x2", "HeadNormPattern x2"]
