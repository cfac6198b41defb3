"""The results that the manual is made from."""

import re
from collections import defaultdict
from pathlib import Path

from tools import models
from tools.bench import jobs
from tools.pages import ROOT

FOLDER = ROOT / "tools/results"

Results = dict[tuple[str, str], dict[str, float]]
"""By case and metric, each implementation's value, all from one card."""


def _key(row: jobs.Row) -> tuple[str, str]:
    return row["case"], row["metric"]


def _is_ours(row: jobs.Row) -> bool:
    """Whether it measures what its case is about: a kernel of ours, or the copy that is a floor."""
    return row["implementation"].startswith(("ours", "copy"))


def _with_ours(rows: list[jobs.Row]) -> set[tuple[str, str]]:
    return {_key(row) for row in rows if _is_ours(row)}


def by_card() -> dict[str, list[jobs.Row]]:
    """The card with the latest run first. Each case is left to the card that timed it last."""
    files = {path.stem.split("-")[1].upper(): jobs.load(path) for path in FOLDER.glob("nvidia-*")}
    cards = sorted(files, key=lambda x: (max(row["date"] for row in files[x]), x), reverse=True)
    ours = [(row, card) for card in cards for row in files[card] if _is_ours(row)]
    last = {_key(row): card for row, card in sorted(ours, key=lambda x: (x[0]["date"], x[1]))}
    return {x: [row for row in files[x] if last.get(_key(row), x) == x] for x in cards}


def values_of(rows: list[jobs.Row]) -> Results:
    results: Results = defaultdict(dict)
    for row in rows:
        results[_key(row)][row["implementation"]] = row["value"]
    return dict(results)


def add(path: Path) -> None:
    """To its card's file. A value of ours replaces the baselines too: no gain spans two runs."""
    old, new = jobs.load(FOLDER / path.name), jobs.load(path)
    renewed = _with_ours(new)
    kept = [row for row in old if _key(row) not in renewed]
    taken = {*map(_key, kept)}
    if new:
        jobs.save(FOLDER / path.name, kept + [row for row in new if _key(row) not in taken])


def natural(*texts: str) -> list[object]:
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", " ".join(texts))]


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def share_of_floor(results: Results, label: str, values: dict[str, float]) -> str:
    model, _, work = label.partition(", ")
    if model not in models.DENSE_SHAPES or not re.fullmatch(r"batch \d+", work):
        return ""
    if "ours" not in values or not (copy := results.get(("copy", "TB/s"))):
        return ""
    return f"{models.weight_bytes(model) / (1e6 * copy['copy']) / values['ours']:.0%}"
