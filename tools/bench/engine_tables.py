"""The tables with a row for each vLLM engine or server. What lacks one of its sides is left out."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from tools.bench.results import Results, natural, number, share_of_floor
from tools.pages import markdown

MAIN_STEPS = ("batch 1", "batch 8", "batch 32")
_CONTROL = ", default against itself"
_PAIRS = {
    "": ("default", "ours"),
    ", against Marlin": ("Marlin", "ours"),
    _CONTROL: ("default", "default again"),
}
_COSTS = {
    "peak MB": "Peak MB",
    "cold CPU s": "Cold start, CPU s",
    "CPU s": "Start, CPU s",
    "warm CPU s": "Warm start, CPU s",
}
_Pair = tuple[float, float]
Cells = dict[str, dict[str, str]]


def pairs(results: Results, host: str, metric: str) -> dict[tuple[str, str], _Pair]:
    """By engine and step, the baseline's value and ours."""
    return {
        (found[1] + note, found[2]): (values[first], values[second])
        for (case, kind), values in results.items()
        if kind == metric and (found := re.fullmatch(f"{host} (.*), (.*)", case))
        for note, (first, second) in _PAIRS.items()
        if first in values and second in values
    }


def both(pair: _Pair, more_is_better: bool = False) -> str:
    gain = pair[1] / pair[0] if more_is_better else pair[0] / pair[1]
    return f"{number(pair[0])} / {number(pair[1])} **{gain:.2f}x**"


def table(cells: Cells) -> Iterator[str]:
    columns = sorted({column for row in cells.values() for column in row}, key=natural)
    rows = [[x, *(cells[x].get(each, "") for each in columns)] for x in sorted(cells, key=natural)]
    return markdown(["", *columns], rows)


def _main_steps(metric: str, results: Results) -> Iterator[str]:
    cells: Cells = defaultdict(dict)
    for (engine, step), pair in pairs(results, "vLLM", metric).items():
        if step in MAIN_STEPS:
            floor = share_of_floor(results, f"{engine}, {step}", {"ours": pair[1]})
            cells[engine][step] = both(pair) + f" ({floor})" * bool(floor and metric == "GPU us")
    return table(cells)


def _other_steps(results: Results) -> Iterator[str]:
    cells: Cells = defaultdict(dict)
    walls = pairs(results, "vLLM", "wall us")
    for (engine, step), on_gpu in pairs(results, "vLLM", "GPU us").items():
        if step not in MAIN_STEPS:
            found = filter(None, (on_gpu, walls.get((engine, step))))
            cells[engine][step] = " / ".join(f"{theirs / ours:.2f}" for theirs, ours in found)
    return table(cells)


def _host_bound(results: Results) -> Iterator[str]:
    """Both sides' wall times choose the steps. One side's would pick out its slow spells."""
    decodes, prefills, control = list[float](), list[float](), list[float]()
    walls = pairs(results, "vLLM", "wall us")
    for (engine, step), (gpu_us, _) in pairs(results, "vLLM", "GPU us").items():
        pair = walls.get((engine, step))
        if pair and statistics.geometric_mean(pair) >= 1.2 * gpu_us and "Marlin" not in engine:
            kind = decodes if step.startswith("batch") else prefills
            (control if engine.endswith(_CONTROL) else kind).append(pair[0] / pair[1])
    rows = []
    for label, gains in (
        ("Decodes", decodes),
        ("Prefills", prefills),
        ("Default against itself", control),
    ):
        if gains:
            mean = f"**{statistics.geometric_mean(gains):.2f}x**"
            rows.append([label, str(len(gains)), mean, f"{min(gains):.2f}x to {max(gains):.2f}x"])
    return markdown(["", "Steps", "Geometric mean of the gains in wall time", "Range"], rows)


def _costs(results: Results) -> Iterator[str]:
    cells: Cells = defaultdict(dict)
    for metric, title in _COSTS.items():
        for (engine, step), pair in pairs(results, "vLLM", metric).items():
            cells[engine][f"{title}, {step}" if "prefill" in step else title] = both(pair)
    return table(cells)


def _serving(results: Results) -> Iterator[str]:
    cells: Cells = defaultdict(dict)
    for metric in ("tokens/s", "median gap us", "p99 gap us", "mean gap us"):
        for (server, clients), pair in pairs(results, "serving", metric).items():
            cells[f"{server}, {clients}"][metric] = both(pair, metric == "tokens/s")
    return table(cells)


TABLES: dict[str, Callable[[Results], Iterator[str]]] = {
    "vllm-gpu": partial(_main_steps, "GPU us"),
    "vllm-wall": partial(_main_steps, "wall us"),
    "vllm-other-steps": _other_steps,
    "vllm-host": _host_bound,
    "vllm-costs": _costs,
    "serving": _serving,
}
