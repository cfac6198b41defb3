"""`python -m tests.passes.perplexity`: fused and unfused, on 2048 tokens of Python's manual."""

import json
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_passes.demo import MODEL
from tests.harness import DEVICE, Interpreting


def perplexity(forward, windows):
    losses = [
        torch.nn.functional.cross_entropy(
            forward(ids, use_cache=False).logits[0, :-1].float(), ids[0, 1:]
        )
        for ids in windows
    ]
    return torch.stack(losses).mean().exp().item()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    text = " ".join((topics["execmodel"] + topics["objects"] + topics["calls"]).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids.to(DEVICE)
    windows = [ids.clone() for ids in tokens[0, :2048].reshape(32, 1, 64)]  # Our kernels' sizes.
    results = {}
    for dtype in (torch.bfloat16, torch.float16):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(DEVICE)
        compiled = torch.compile(model, backend=(backend := Interpreting()))
        results[str(dtype)] = perplexity(compiled, windows), perplexity(model, windows)
        assert backend.report.counts["fused_linear"] == 121
    print(json.dumps(results))
