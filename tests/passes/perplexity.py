"""`python -m tests.passes.perplexity TOKENS FORMAT...`: fused and unfused, on Python's manual.

A format is `bfloat16`, `float16` or one of torchao's in `torchao_configs.py`.
"""

import json
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_passes.demo import MODEL
from fusion_passes.testing import RecordingBackend
from tests.harness import DEVICE
from tests.passes.torchao_configs import CONFIGS, quantize


def perplexity(forward, windows):
    losses = [
        torch.nn.functional.cross_entropy(
            forward(ids, use_cache=False).logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten()
        )
        for ids in windows
    ]
    return torch.stack(losses).mean().exp().item()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    pages = ("execmodel", "objects", "calls", "specialnames")
    text = " ".join("".join(topics[page] for page in pages).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids.to(DEVICE)
    results = {}
    for name in sys.argv[2:]:
        dtype = torch.bfloat16 if name in CONFIGS else getattr(torch, name)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(DEVICE)
        if name in CONFIGS:
            quantize(model.model, name)
        # The kernels are for 64 tokens. The references are quicker on more at a time.
        rows = tokens[0, : int(sys.argv[1])].reshape(-1, 1 if DEVICE == "cuda" else 8, 64)
        windows = [ids.clone() for ids in rows]
        unfused, backend = perplexity(model, windows), RecordingBackend()
        for layer in model.model.layers:  # They share one graph.
            layer.compile(backend=backend, fullgraph=True)
        results[name] = perplexity(model, windows), unfused
        assert backend.report.counts["quant_matmul" if name in CONFIGS else "fused_linear"] == 4
        torch.compiler.reset()
    print(json.dumps(results))
