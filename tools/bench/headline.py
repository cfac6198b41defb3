"""The README's plot."""

from fusion_passes.cli import plot
from tools.bench.engine_tables import MAIN_STEPS, pairs
from tools.bench.results import Results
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


def gains(results: Results) -> plot.Panel:
    times = pairs(results, "vLLM", "wall us")
    return {
        step: {
            label: pair[0] / pair[1]
            for engine, label in _ENGINES.items()
            if (pair := times.get((engine, step)))
        }
        for step in MAIN_STEPS
    }


def draw(results: Results) -> None:
    title = "Wall time of a decode step on an H200, against vLLM's default"
    plot.draw(PLOT, {title: gains(results)})
