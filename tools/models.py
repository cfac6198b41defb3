"""The model shapes that benchmarks and tuning use. Weights are random."""

import json
from pathlib import Path
from typing import Any

SHAPES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_text())
HEADLINE = ("qwen3-0.6b", "llama-3.2-1b", "qwen3-8b")


def linears(model: str) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each linear layer, with siblings counted together."""
    shape = SHAPES[model]
    hidden, inner = shape["hidden_size"], shape["intermediate_size"]
    q, kv = (shape[f"num_{kind}_heads"] * shape["head_dim"] for kind in ("attention", "key_value"))
    return {
        "qkv": (q + 2 * kv, hidden),
        "out": (hidden, q),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
        "head": (shape["vocab_size"], hidden),
    }


def weight_bytes(model: str) -> int:
    """What one decode step must read, in 16-bit weights."""
    sizes = {name: 2 * n * k for name, (n, k) in linears(model).items()}
    head = sizes.pop("head")
    return head + SHAPES[model]["num_hidden_layers"] * sum(sizes.values())


def config(model: str, layers: int | None = None) -> Any:
    from transformers import AutoConfig

    shape = {**SHAPES[model], "max_position_embeddings": 16384}
    return AutoConfig.for_model(**shape | ({"num_hidden_layers": layers} if layers else {}))
