import re

import pytest

from fusion_kernels.cards import sm_90
from fusion_kernels.cards.card import MEASURED
from fusion_kernels.cards.problem import Baseline, Finding
from tools import coverage, defaults
from tools.bench import engine_tables, headline, jobs, results, tables
from tools.pages import ROOT
from tools.uncompiled import page as uncompiled


def test_the_benchmark_tables_are_those_of_the_results():
    page = "".join(path.read_text() for path in tables.PAGES)
    assert tables.render(page) == page
    assert all(f"<!-- table: {name} " in page for name in tables.TABLES | engine_tables.TABLES)


def test_every_gpu_time_in_the_results_counts_in_a_table():
    rows = [row for each in results.by_card().values() for row in each]
    names = re.findall(r"<!-- table: (\S+) ", "".join(path.read_text() for path in tables.PAGES))
    timed = [row for row in rows if row["metric"] == "GPU us"]
    for case in {row["case"] for row in timed}:
        own = [row for row in timed if row["case"] == case]
        assert any(tables._table(name, own) for name in names), case


def test_a_4_bit_layer_that_lacks_one_side_keeps_the_other_pair():
    sides = {"Machete": 4, "Marlin": 3, "ours, as Machete's": 2}
    _, _, *lines = tables.four_bit_layers({("4-bit layer, 8 tokens, m", "GPU us"): sides})
    assert lines == ["| m, Machete | 4 / 2 **2.00x** |"]


def test_a_slow_spell_of_either_side_counts_as_waiting_for_the_host():
    found = {}
    for batch, walls in enumerate([(200, 100), (100, 200), (110, 100)]):
        for metric, pair in (("wall us", walls), ("GPU us", (100, 90))):
            found[f"vLLM m, batch {batch}", metric] = {"default": pair[0], "ours": pair[1]}
    *_, line = engine_tables.TABLES["vllm-host"](found)
    assert line == "| Decodes | 2 | **1.00x** | 0.50x to 2.00x |"


def test_a_later_run_replaces_the_cases_that_have_no_side_called_ours(monkeypatch, tmp_path):
    monkeypatch.setattr(results, "FOLDER", tmp_path / "kept")
    results.FOLDER.mkdir()
    sides = [("copy", "copy"), ("layer", "Marlin"), ("layer", "ours, as Marlin's")]
    for value in (1, 2):
        rows = [jobs.row(case, "GPU us", side, value) for case, side in sides]
        jobs.save(path := tmp_path / "nvidia-h200.jsonl", rows)
        results.add(path)
    assert [row["value"] for row in jobs.load(results.FOLDER / path.name)] == [2, 2, 2]


def test_a_gain_never_spans_two_runs_or_cards(monkeypatch, tmp_path):
    def add(card, day, *measured):
        context = {"commit": f"c{day}", "date": f"2026-01-0{day}"}
        rows = [jobs.row(f"vLLM qwen3-8b{x}, batch {n}", "wall us", *y) for x, n, *y in measured]
        jobs.save(path := tmp_path / f"nvidia-{card}.jsonl", [row | context for row in rows])
        results.add(path)

    monkeypatch.setattr(results, "FOLDER", tmp_path / "kept")
    results.FOLDER.mkdir()
    sides = ("default", 6), ("ours", 3)
    add("h200", 1, *((stored, 1, *side) for stored in ("", " FP8") for side in sides))
    add("h100-80gb", 2, *(("", batch, *side) for batch in (1, 8, 32) for side in sides))
    halves = ("", 8, "default", 9), ("", 32, "ours", 1), (" FP8", 1, "default", 9)
    add("h100-80gb", 3, ("", 1, "default", 4), ("", 1, "ours", 5), *halves)
    gains = [{x[-4:]: gain for x, gain in each.items()} for each in headline.gains().values()]
    assert gains == [{"H100": 0.8, "H200": 2}, {"H100": 2}, {}]
    page = tables.render("<!-- table: vllm-wall --><!-- end -->").splitlines()
    assert [line for line in page if line.startswith(("*", "| qwen"))] == [
        "*H100, at c2 and c3*",
        "| qwen3-8b | 4 / 5 **0.80x** | 6 / 3 **2.00x** |",
        "*H200, at c1*",
        "| qwen3-8b FP8 | 6 / 3 **2.00x** |",
    ]


def test_the_defaults_are_those_of_the_cards():
    page = defaults.PAGE.read_text()
    assert defaults.render(page) == page, "run python -m tools.defaults"


def test_a_new_finding_gets_rows_in_the_defaults(monkeypatch):
    def loses(problem):
        (head,) = problem.widths
        pays = head == 128 and problem.dtype.itemsize == 2 and not problem.fp8
        return None if pays and 3 <= problem.tokens.fixed <= 100 else "slower"

    findings = {("new", Baseline.CUBLAS): Finding(loses)}
    monkeypatch.setattr(sm_90, "MEASURED", sm_90.MEASURED._replace(findings=findings))
    monkeypatch.setitem(MEASURED, "sm_90", sm_90.MEASURED)
    header, _, *rows = defaults.tables()["defaults"]
    assert header.endswith("| Case | sm_90 |") and rows == [
        "| `new` | cuBLAS |  | 3 to 100, in 16 bits |",
        "|  |  | with FP8 storage | off |",
    ]


def test_every_link_between_pages_leads_to_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w/-]+\.md)?(?:#([\w-]+))?\)", page.read_text()):
            text = (page.parent / file if file else page).read_text()
            titles = re.findall(r"^#+ (.*)", text.lower(), re.M)
            anchors = {re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles}
            assert not anchor or anchor in anchors, f"{page.name}: {file}#{anchor}"


def test_the_tables_of_models_are_those_of_the_sweep():
    page, rows = coverage.PAGE.read_text(), list(coverage.load().values())
    assert coverage.render(page, rows) == page
    assert rows and not [row["model"] for row in rows if row["result"].isupper()]


@pytest.mark.slow
def test_the_table_of_uncompiled_architectures_is_that_of_the_sweep():
    page, rows = uncompiled.PAGE.read_text(), uncompiled.load()
    assert rows and uncompiled.render(page, rows) == page
