"""Nemotron-H in vLLM on a GPU, under CUDA graphs. Stock vLLM is its judge."""

import random

import pytest
import torch

from tests.families import tiny_model
from tests.vllm.runs import start
from tests.vllm.test_on_gpu import OPTIONS
from tests.vllm.unported import VOCABULARY, assert_same_until_they_part

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": VOCABULARY, "head_dim": 128}
SIZES |= {"mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 128, "chunk_size": 64}
SIZES |= {"layers_block_type": ["mamba", "mlp", "attention", "mamba"], "initializer_range": 0.04}
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
DRAFTS |= {"prompt_lookup_min": 1}


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_nemotron_h(drafts, tmp_path, environment):
    """Requests end at different times, so batches are mixed and padded, and slots are reused."""
    tiny_model("nemotron_h", 4, **SIZES, max_position_embeddings=512).save_pretrained(tmp_path)
    rng = random.Random(0)
    prompts = [rng.choices(range(1, 256), k=rng.choice((2, 15, 60, 300))) for _ in range(24)]
    new_tokens = [rng.randint(2, 16) for _ in prompts]
    options = {**OPTIONS, "max_num_seqs": 8, "max_logprobs": VOCABULARY}
    options |= {"speculative_config": DRAFTS, "disable_log_stats": False} if drafts else {}
    del environment["FUSION_PASSES_FORCE"]
    waits = []
    for name, passes in (("stock", {}), ("fused", {"custom_passes": ["all"]})):
        chosen = {**options, "compilation_config": {"cudagraph_capture_sizes": [4, 32], **passes}}
        waits.append(start(tmp_path, name, environment, prompts, new_tokens, chosen))
    stock, fused = (wait() for wait in waits)
    assert_same_until_they_part(stock, fused, torch.bfloat16)
    assert "linear_attention x4" in fused.summary.split(";")[0]  # Two mixers and their norms.
    assert "Mamba2's prefills and mixed batches keep" in fused.summary
    assert not drafts or fused.counters["num_draft_tokens"] > fused.counters["num_accepted_tokens"]
