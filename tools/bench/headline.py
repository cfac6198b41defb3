"""`python -m tools.bench.headline`: draw the README's plot from the results."""

from fusion_passes.cli import plot
from tools import models
from tools.bench.tables import load
from tools.pages import ROOT

PLOT = ROOT / "docs/headline.svg"
_STEPS = ("batch 1", "batch 8", "batch 32", "batch 256", "prefill 1024", "prefill 4096")
_MODELS = (*models.HEADLINE, "deepseek-v2-lite", "qwen3-30b-a3b")


def gains(metric: str) -> plot.Panel:
    results = load()

    def gain(name: str, step: str) -> float:
        times = results[f"vLLM {name}, {step}", metric]
        return times["default"] / times["ours"]

    return {name: {step: gain(name, step) for step in _STEPS} for name in _MODELS}


if __name__ == "__main__":
    plot.draw(PLOT, {
        "GPU time of a step on an H200, against vLLM's default": gains("GPU us"),
        "Wall time of the same steps, on a slow and noisy host": gains("wall us"),
    })  # fmt: skip
