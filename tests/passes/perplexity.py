"""`python -m tests.passes.perplexity [TOKENS]`: fused and unfused, on Python's manual."""

import json
import sys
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
    count = int(sys.argv[1]) if sys.argv[1:] else 2048
    windows = [ids.clone() for ids in tokens[0, :count].reshape(-1, 1, 64)]  # Our kernels' sizes.
    results = {}
    for dtype in (torch.bfloat16, torch.float16):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(DEVICE)
        compiled = torch.compile(model, backend=(backend := Interpreting()))
        results[str(dtype)] = perplexity(compiled, windows), perplexity(model, windows)
        assert backend.report.counts["fused_linear"] == 121
    print(json.dumps(results))
