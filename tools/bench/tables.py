"""`python -m tools.bench.tables [FILE...]`: add runs' results; remake the tables and the plot."""

import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

from tools.bench import engine_tables, headline
from tools.bench.jobs import Row
from tools.bench.results import Results, add, by_card, natural, number, share_of_floor, values_of
from tools.pages import ROOT, fill, markdown

PAGES = ROOT / "docs/benchmarks.md", ROOT / "docs/kernel-benchmarks.md"

# For each table: the cases, the metric, and whether more is better.
TABLES = {
    "transformers-decode": (r"transformers [^(]*, batch", "GPU us", False),
    "transformers-shapes": (r"transformers .*\(4 layers", "GPU us", False),
    "transformers-families": (r"transformers .*\((2 layers|1 lightning)", "GPU us", False),
    "transformers-generate": (r"transformers", "wall us a token", False),
    "transformers-host": (r"transformers", "wall us without CUDA graphs", False),
    "accelerate": (
        r"generate\(\)",
        "wall us (a token|to the first token|between tokens)|GPU us",
        False,
    ),
    "quant-producers": (r"\w+_quant, ", "GPU us", False),
    "quant-bandwidth": (r"\w+_quant, ", "share of copy", True),
    "quant-placement": (r"placement ", "GPU us", False),
    "weight-only": (r"weight-only ", "GPU us", False),
    "vllm-start-up": (r"vLLM \S+,", "cold s|warm s", False),
    "vllm-capacity": (r"vLLM", "KV-cache tokens", True),
    "bandwidth": (r"(?!paged decode|lightning|recurrence|\w+_quant, )", "share of copy", True),
    "static-cache": (r"rope_kv_cache, ", "GPU us", False),
    "paged-cache": (r"paged rope_kv_cache, ", "GPU us", False),
    "paged-decode": (r"paged decode", "GPU us", False),
    "paged-bandwidth": (r"paged decode", "share of copy", True),
    "paged-prefill": (r"paged prefill", "GPU us", False),
    "dense-attention": (r"dense ", "GPU us", False),
    "pointwise": (r"(add_rms|gated_|qk_norm).*, ", "GPU us", False),
    "untuned": (r"untuned ", "GPU us", False),
    "linear-batches": (r"layer ", "GPU us", False),
    "latent-decode": (r"latent decode", "GPU us", False),
    "latent-layer": (r"latent layer", "GPU us", False),
    "latent-sparse": (r"sparse ", "GPU us", False),
    "latent-others": (r"top-k|latent write", "GPU us", False),
    "lightning": (r"lightning |gated norm", "GPU us", False),
    "mixture": (r"mixture ", "GPU us", False),
    "transformers-mixture": (r"transformers .*of experts", "GPU us", False),
    "overrides-eager": (r"eager ", "wall us", False),
    "lightning-bandwidth": (r"lightning ", "share of copy", True),
    "recurrence": (r"recurrence ", "GPU us", False),
    "recurrence-bandwidth": (r"recurrence ", "share of copy", True),
}
_GRIDS = r"transformers-(shapes|families|host)|linear-batches|recurrence.*"
"""The tables that have a cell for each model and step, instead of a row."""


def comparison(results: Results, cases: str, metrics: str, more_is_better: bool) -> Iterator[str]:
    """Every implementation's value, and our gain over the best of the baselines."""
    chosen = [key for key in results if re.match(cases, key[0]) and re.fullmatch(metrics, key[1])]
    names = sorted(
        {name for key in chosen for name in results[key]}, key=lambda n: ("ours" in n, n)
    )
    rows, gains, floors = [], [], []
    for case, metric in sorted(chosen, key=lambda key: natural(*key)):
        values = results[case, metric]
        baselines = [value for name, value in values.items() if "ours" not in name]
        gain = ""
        if baselines and (ours := values.get("ours")):
            gains.append(ours / max(baselines) if more_is_better else min(baselines) / ours)
            gain = f"**{gains[-1]:.2f}x**"
        label = re.sub(
            r"^(transformers|vLLM|generate\(\)|placement|weight-only|mixture|eager|untuned) ",
            "",
            case,
        ) + (f", {metric}" if "|" in metrics else "")
        rows.append([label, *(number(values.get(name)) for name in names), gain])
        floors.append(share_of_floor(results, label, values) if metric == "GPU us" else "")
    header = ["", *names, "Gain"]
    if any(floors):
        header, rows = [*header, "Floor"], [[*r, f] for r, f in zip(rows, floors, strict=True)]
    if "rope_kv_cache" in cases and gains:
        mean = f"**{statistics.geometric_mean(gains):.2f}x**"
        rows.append(["geometric mean", *[""] * len(names), mean])
    return markdown(header, rows)


def grid(results: Results, cases: str, metric: str, more_is_better: bool) -> Iterator[str]:
    """The best baseline, ours and the gain, by model and step. The longer list goes down."""
    cells: dict[tuple[str, str], str] = {}
    for case, _ in [key for key in results if re.match(cases, key[0]) and key[1] == metric]:
        values, label = results[case, metric], case.partition(" ")[2]
        if "ours" not in values or len(values) == 1:
            continue
        baselines = [x for name, x in values.items() if "ours" not in name]
        pair = (max if more_is_better else min)(baselines), values["ours"]
        is_step = metric == "GPU us" and not case.startswith("layer ")
        floor = share_of_floor(results, label, values) if is_step else ""
        model, _, step = label.rpartition(", ")
        cells[model, step] = engine_tables.both(pair, more_is_better)
        cells[model, step] += f" ({floor})" * bool(floor)
    is_turned = len({model for model, _ in cells}) > len({step for _, step in cells})
    rows: engine_tables.Cells = defaultdict(dict)
    for (model, step), cell in cells.items():
        down, across = (model, step) if is_turned else (step, model)
        rows[down][across] = cell
    return engine_tables.table(rows)


def compile_times(results: Results) -> Iterator[str]:
    rows = []
    for case, metric in sorted(results, key=lambda key: natural(*key)):
        if metric == "s in our passes" and re.fullmatch(r"\S+ \S+, batch 1", case):
            passes, whole = results[case, metric]["ours"], results[case, "compile s"]
            cells = [number(value) for value in (whole.get("inductor"), whole["ours"], passes)]
            rows.append(
                [case.removeprefix("transformers "), *cells, f"{passes / whole['ours']:.1%}"]
            )
    return markdown(["", "inductor", "ours", "In our passes", "Share"], rows)


def scaled_matmuls(results: Results) -> Iterator[str]:
    """The geometric mean of the gains over all layers, and their range."""
    gains: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for case, metric in sorted(results, key=lambda key: natural(*key)):
        if found := re.match(r"matmul (.+ tokens), ", case):
            values = results[case, metric]
            best = min(value for name, value in values.items() if "ours" not in name)
            gains[found[1]].append((best / values["ours"], best / values["ours without PDL"]))
    if not gains:
        return iter(())
    gains["all"] = [pair for pairs in gains.values() for pair in pairs]
    rows = []
    for label, pairs in gains.items():
        ours, plain = zip(*pairs, strict=True)
        means = [f"{statistics.geometric_mean(each):.2f}x" for each in (ours, plain)]
        rows.append([label, f"**{means[0]}**", f"{min(ours):.2f}x", f"{max(ours):.2f}x", means[1]])
    return markdown(["", "Gain", "Lowest", "Highest", "Without PDL"], rows)


def four_bit_layers(results: Results) -> Iterator[str]:
    """Each of vLLM's kernels against ours on the same packing."""
    cells: engine_tables.Cells = defaultdict(dict)
    for (case, _), values in results.items():
        if found := re.fullmatch(r"4-bit layer, (.+), (.+)", case):
            for kernel in ("Machete", "Marlin"):
                if kernel in values and (ours := values.get(f"ours, as {kernel}'s")):
                    cell = engine_tables.both((values[kernel], ours))
                    cells[f"{found[2]}, {kernel}"][found[1]] = cell
    return engine_tables.table(cells)


def overrides(results: Results) -> Iterator[str]:
    """The gain at each token count, on the GPU and with the host's cost."""
    gains: dict[str, dict[tuple[str, int], str]] = defaultdict(dict)
    for (case, metric), values in sorted(results.items()):
        if found := re.fullmatch(r"override (\w+), (\d+) tokens", case):
            gains[found[1]][metric, int(found[2])] = f"{values['vLLM'] / values['ours']:.2f}x"
    columns = sorted({column for row in gains.values() for column in row})
    header = [f"{metric.removesuffix(' us')}, {tokens}" for metric, tokens in columns]
    rows = [[name, *(row.get(column, "") for column in columns)] for name, row in gains.items()]
    return markdown(["", *header], rows)


_SUMMARIES: dict[str, Callable[[Results], Iterator[str]]]
_SUMMARIES = {"compile": compile_times, "scaled-matmul": scaled_matmuls, "overrides": overrides}
_SUMMARIES |= {"four-bit-layers": four_bit_layers} | engine_tables.TABLES


def _table(name: str, rows: list[Row]) -> list[str]:
    """Nothing, if none of `rows` belongs in it."""
    results = values_of(rows)
    if name in TABLES:
        lines = [*(grid if re.fullmatch(_GRIDS, name) else comparison)(results, *TABLES[name])]
    else:
        lines = [*_SUMMARIES[name](results)]
    return [] if lines and lines[-1].startswith("| ---") else lines


def _run_of(row: Row) -> tuple[str, str]:
    return row["commit"], f" with `{row['flags']}`" if "flags" in row else ""


def _caption(card: str, runs: list[tuple[str, str]]) -> str:
    """Neighbours with the same flags name them once."""
    groups = groupby(runs, key=lambda run: run[1])
    parts = (" and ".join(commit for commit, _ in same) + flags for flags, same in groups)
    return f"*{card}, at {', and at '.join(parts)}*"


def render(page: str) -> str:
    cards = by_card()

    def tables(name: str) -> list[str]:
        """One for each card, under the commits that it comes from."""
        lines = []
        for card, rows in cards.items():
            runs = dict.fromkeys(map(_run_of, sorted(rows, key=lambda row: row["date"])))
            if used := [x for x in runs if _table(name, [r for r in rows if _run_of(r) == x])]:
                lines += ["", _caption(card, used), "", *_table(name, rows)]
        return lines[1:] or ["Not measured."]

    return fill(page, tables)


if __name__ == "__main__":
    for file in sys.argv[1:]:
        add(Path(file))
    headline.draw()
    for path in PAGES:
        path.write_text(render(path.read_text()))
