"""The README's plot."""

from fusion_passes.cli import plot
from tools.bench.engine_tables import MAIN_STEPS, pairs
from tools.bench.results import by_card, values_of
from tools.pages import ROOT

PLOT = ROOT / "docs/headline.svg"
_ENGINES = {
    "qwen3-0.6b": "16-bit\nQwen3\n0.6B",
    "qwen3-8b": "16-bit\nQwen3\n8B",
    "qwen3-14b": "16-bit\nQwen3\n14B",
    "qwen3-8b FP8": "FP8\nQwen3\n8B",
    "qwen3-8b AWQ": "4-bit\nQwen3\n8B",
    "qwen3-32b GPTQ": "4-bit\nQwen3\n32B",
    "qwen3.5-4b": "Hybrid\nQwen3.5\n4B",
    "qwen3.5-27b W4A16": "Hybrid\nQwen3.5\n27B, 4-bit",
    "deepseek-v2-lite": "Mixture\nDeepSeek\nV2-Lite",
    "gpt-oss-20b MXFP4 experts": "Mixture\ngpt-oss\n20B, 4-bit",
    "qwen3-30b-a3b GPTQ": "Mixture\nQwen3\n30B, 4-bit",
}


def gains() -> plot.Panel:
    cards = {card: pairs(values_of(rows), "vLLM", "wall us") for card, rows in by_card().items()}
    panel: plot.Panel = {step: {} for step in MAIN_STEPS}
    for engine, label in _ENGINES.items():
        for card, times in cards.items():
            found = {step: pair for step in MAIN_STEPS if (pair := times.get((engine, step)))}
            for step, (theirs, ours) in found.items():
                panel[step][f"{label}\non an {card}"] = theirs / ours
            if found:
                break
    return panel


def draw() -> None:
    plot.draw(
        PLOT, {"Wall time of a decode step, against vLLM's default on the same card": gains()}
    )
