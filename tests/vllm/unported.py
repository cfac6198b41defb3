"""Models that only vLLM has. They get random weights, and stock vLLM is their judge."""

import torch
from transformers import AutoConfig

from fusion_passes.testing.accuracy import ULPS, relative_error
from tests.families import DEEPSEEK
from tests.vllm.runs import start

VOCABULARY = 256
SIDES = {"stock": {}, "fused": {"custom_passes": ["all"]}}
_SHARED = {**DEEPSEEK, "hidden_size": 256, "intermediate_size": 512, "vocab_size": VOCABULARY}
_SHARED |= {"q_lora_rank": 128, "first_k_dense_replace": 9, "max_position_embeddings": 512}


def save_bailing(folder, heads, **changes):
    """A layer of lightning attention, then one of latent attention."""
    settings = {"num_experts": 1, "layer_group_size": 2, "use_bias": False, "use_qkv_bias": False}
    settings |= {"use_qk_norm": True, "group_norm_size": 2, "partial_rotary_factor": 0.5}
    _save(folder, "BailingMoeV2_5", heads, {**settings, "head_dim": 128, **changes})


def save_sparse_deepseek(folder):
    settings = {"index_topk": 128, "index_n_heads": 32, "index_head_dim": 128}
    _save(folder, "DeepseekV32", 16, settings)


def _save(folder, architecture, heads, settings):
    config = AutoConfig.for_model(
        "deepseek_v3", **_SHARED | settings, num_hidden_layers=2, num_attention_heads=heads,
        num_key_value_heads=heads, architectures=[f"{architecture}ForCausalLM"],
    )  # fmt: skip
    config.save_pretrained(folder)


def start_sides(
    folder, environment, prompts, new_tokens, options, stand_ins=(), sides=tuple(SIDES)
):
    """A function that waits for the runs without our passes and with them."""
    environment = {**environment, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    options = {**options, "load_format": "dummy", "max_logprobs": VOCABULARY}
    compilation, waits = options.get("compilation_config", {}), []
    for name in sides:
        chosen = {**options, "compilation_config": compilation | SIDES[name]}
        job = {"stand_ins": ["random_weights", *stand_ins]}
        waits.append(start(folder, name, environment, prompts, new_tokens, chosen, **job))
    return lambda: [wait() for wait in waits]


def _until_they_part(*runs):
    """For each request, a row of values for each run. A near tie may send runs different ways."""
    requests, steps = [], 0
    for results in zip(*(run.results for run in runs), strict=True):
        tokens = zip(*(each["tokens"] for each in results), strict=True)
        same = [len(set(chosen)) == 1 for chosen in tokens]
        shared = [*same, False].index(False) + 1
        values = torch.tensor([each["logprobs"] for each in results], dtype=torch.float64)
        requests.append(values[:, : shared * VOCABULARY])
        steps += len(same)
    expected = torch.cat(requests, 1)[0]
    assert len(expected) > steps * VOCABULARY / 2 and expected.std() > 0.5
    return requests


def assert_same_until_they_part(stock, fused, dtype):
    worst = max(relative_error(ours, theirs) for theirs, ours in _until_they_part(stock, fused))
    print(f"{fused.summary}\nrelative difference of the worst request: {worst:.5f}")
    assert worst <= ULPS * torch.finfo(dtype).eps


def errors_until_they_part(exact, *runs):
    expected, *found = torch.cat(_until_they_part(exact, *runs), 1)
    return [relative_error(each, expected) for each in found]
