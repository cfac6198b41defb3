"""`python -m tools.bench.headline`: draw the README's plot from the results."""

from fusion_passes.cli import plot
from tools import models
from tools.bench import jobs
from tools.bench.tables import CARDS, RESULTS, ROOT

PLOT = ROOT / "docs/headline.svg"
_STEPS = ("batch 1", "batch 8", "batch 32", "batch 256", "prefill 1024", "prefill 4096")
_MODELS = {"H200": (*models.HEADLINE, "deepseek-v2-lite"), "H100": ("qwen3-30b-a3b",)}


def gains(metric: str) -> plot.Panel:
    panel: plot.Panel = {}
    for card, names in _MODELS.items():
        rows = (row for row in jobs.load(RESULTS / CARDS[card]) if row["metric"] == metric)
        times = {(r["case"].removeprefix("vLLM "), r["implementation"]): r["value"] for r in rows}
        for name in names:
            panel[f"{name}, {card}"] = {
                step: times[f"{name}, {step}", "default"] / times[f"{name}, {step}", "ours"]
                for step in _STEPS
            }
    return panel


if __name__ == "__main__":
    plot.draw(PLOT, {
        "GPU time of a step, against vLLM's default": gains("GPU us"),
        "Wall time of the same steps, on a slow and noisy host": gains("wall us"),
    })  # fmt: skip
