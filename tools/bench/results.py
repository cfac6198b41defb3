"""The results that the manual is made from."""

import re
from collections import defaultdict
from pathlib import Path

from tools import models
from tools.bench import jobs
from tools.pages import ROOT

FILE = ROOT / "tools/results/nvidia-h200.jsonl"

Results = dict[tuple[str, str], dict[str, float]]
"""By case and metric, each implementation's value."""


def load() -> Results:
    results: Results = defaultdict(dict)
    for row in jobs.load(FILE):
        results[row["case"], row["metric"]][row["implementation"]] = row["value"]
    return dict(results)


def add(path: Path) -> None:
    """A value of ours replaces the old baselines too, so that a gain never spans two runs."""
    if path.name != FILE.name:
        raise SystemExit(f"the manual has the results in {FILE.name}, not those of another card")
    old, new = jobs.load(FILE), jobs.load(path)

    def key(row: jobs.Row) -> tuple[str, str]:
        return row["case"], row["metric"]

    renewed = {key(row) for row in new if row["implementation"] == "ours"}
    kept = [row for row in old if key(row) not in renewed]
    taken = {*map(key, kept)}
    jobs.save(FILE, kept + [row for row in new if key(row) not in taken])


def natural(*texts: str) -> list[object]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", " ".join(texts))]


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def share_of_floor(results: Results, label: str, values: dict[str, float]) -> str:
    model, _, work = label.partition(", ")
    if model not in models.DENSE_SHAPES or not re.fullmatch(r"batch \d+", work):
        return ""
    floor = models.weight_bytes(model) / (1e6 * results["copy", "TB/s"]["copy"])
    return f"{floor / values['ours']:.0%}" if "ours" in values else ""
