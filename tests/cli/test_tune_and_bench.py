import json
import random
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.linear import config as settings
from fusion_kernels.linear.config import LinearConfig, LinearSizes
from fusion_passes.cli import bench, plot, tune
from fusion_passes.cli.models import Source
from fusion_passes.cli.outcome import Answer, Failure
from fusion_passes.cli.ranks import Rank
from fusion_passes.pipeline import Pipeline
from fusion_passes.tuning import candidates, search
from fusion_passes.tuning.search import Round
from tests.cli.conftest import new_process

PROBLEM, CONFIG = LinearSizes(16, 1000, 2000, False, True), LinearConfig("gemm", 64, 128, 4, 3)


def test_settings_add_up_take_effect_and_change_the_cache_key(file):
    before, other = Pipeline().uuid(), LinearSizes(1, 8, 8, False, False)
    assert settings.linear_config(PROBLEM, HOPPER) != CONFIG
    tune.save(file, {PROBLEM: CONFIG}, "a card")
    tune.save(file, {other: settings.CUBLAS}, "a card")
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    new_process()
    assert settings.table("sm_90") == settings.shipped_table("sm_90") | {
        PROBLEM: CONFIG,
        other: settings.CUBLAS,
    }
    assert settings.linear_config(PROBLEM, HOPPER) == CONFIG and Pipeline().uuid() != before
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 3', "cannot read version 3"),
        ("]}", "", "Expecting"),
        ('"entries"', '"rows"', "not a launch table"),
        ('"block_n": 64', '"block_n": 48', "entry 1 has settings that no kernel takes"),
        ('"block_n": 64', '"block_n": "64"', "entry 1 has settings that no kernel takes"),
        pytest.param("]}", "," + "[" * 100_000, "nested too deeply", id="deep"),
        ('"prefetch": 0', '"prefetch": 192', "entry 1 has settings that no kernel takes"),
        ('"num_warps": 4', '"num_warps": 64', "64 warps are more than 1024 threads"),
        ('"num_stages": 3', '"num_stages": 12', "needs 245760 bytes of shared memory"),
        ('"block_n": 64', '"block_n": 65536', "a tile has more than 1048576 values"),
        ('"block_k": 128', '"block_k": 8', "tensor cores need"),
        ('"splits": 1', '"splits": 4000000000', "splits share a row of 16 tiles"),
        ('"gemm"', '"gemv"', "entry 1 has settings that no kernel takes"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_left(old, new, words, file, caplog):
    tune.save(file, {PROBLEM: CONFIG}, "a card")
    file.write_text(text := file.read_text().replace(old, new))
    assert settings.table("sm_90") == settings.shipped_table("sm_90")
    assert str(file) in caplog.text and words in caplog.text
    with pytest.raises(Failure, match="left as it is"):
        tune.save(file, {PROBLEM: CONFIG}, "a card")
    assert file.read_text() == text


def test_shared_memory_is_that_of_the_files_card():
    text = settings.format_table({PROBLEM: replace(CONFIG, num_stages=8)}, "a card")
    assert settings.parse_table(text, Card("sm_80"))
    with pytest.raises(ValueError, match="sm_86 has 101376"):
        settings.parse_table(text, Card("sm_86"))


def test_settings_that_fit_because_x_is_not_staged_are_read():
    sizes = LinearSizes(64, 4096, 2056, gated=False, norm=True)
    config = LinearConfig("gemm", 32, 128, 2, 4, slices=2)  # Triton takes 81920 bytes for it.
    text = settings.format_table({sizes: config}, "a card")
    assert settings.parse_table(text, Card("sm_86")) == {sizes: config}


def test_whatever_the_search_may_store_can_be_read():
    rng = random.Random(0)
    for sizes in [*settings.shipped_table("sm_90"), PROBLEM, replace(PROBLEM, k=1100)]:
        start = [*candidates.seeds(sizes), *filter(None, [candidates.at_random(sizes, rng)])]
        for each in [*start, *(c for seed in start for c in candidates.neighbours(seed, sizes))]:
            if candidates.is_sensible(each, sizes):
                assert settings._is_valid(sizes, each), each
                assert not settings._excess(sizes, each, HOPPER), each


def test_the_shortest_search_reaches_every_group_and_begins_with_the_rule(monkeypatch):
    card, layer = Card("sm_80"), [LinearSizes(32, n, 4096, False, False) for n in (4096, 6144)]
    groups = [[replace(each, tokens=tokens) for each in layer] for tokens in (16, 32, 64)]

    class Chain(search.Chain):
        def __init__(self, heads, problems, best):
            self.problems, self.best = problems, best

        def time(self, changes):  # The rule wins only as a whole, and each seed is wrong.
            configs = [
                ((self.best | changes)[p], candidates.by_rule(p, card)) for p in self.problems
            ]
            if any(config not in (rule, settings.CUBLAS) for config, rule in configs):
                raise search.WrongResult
            return 1 if all(config == rule for config, rule in configs) else 2

    threads = SimpleNamespace(Pool=lambda *args: ThreadPool(1))
    for name, stand_in in {"Chain": Chain, "starter": lambda: threads, "_compile": bool}.items():
        monkeypatch.setattr(search, name, stand_in)
    monkeypatch.setattr(search, "card_of", lambda device: card)
    rounds = [*search.climb([((8, 8, 128), each) for each in groups], best := {}, 0)]
    assert rounds == [Round(each, 1, 2) for each in groups] and settings.CUBLAS not in best.values()


def test_a_failed_write_keeps_the_old_file(file, monkeypatch):
    tune.save(file, {PROBLEM: CONFIG}, "a card")
    text = file.read_text()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(Failure, match="No space left"):
        tune.save(file, {PROBLEM: settings.CUBLAS}, "a card")
    assert file.read_text() == text and list(file.parent.iterdir()) == [file]


@pytest.mark.slow
def test_the_problems_come_from_the_graph(config):
    layer, head = sorted(tune.groups_of(Source(str(config())), HOPPER, [16]), key=len, reverse=True)
    shapes = [
        (256, 64, False, True),
        (64, 128, False, False),
        (96, 64, True, True),
        (64, 96, False, False),
    ]
    assert layer == [LinearSizes(16, *each) for each in shapes]
    assert head == [LinearSizes(16, 96, 64, False, True)]
    awq = {"quant_method": "awq", "modules_to_not_convert": ["down_proj"]}
    source = Source(str(config(quantization_config=awq)))
    assert tune.groups_of(source, HOPPER, [16], host="vllm") == [layer[-1:]]


@pytest.mark.slow
@pytest.mark.oldest
def test_the_problems_of_one_rank(config):
    source = Source(str(config()))
    groups = tune.groups_of(source, HOPPER, [1], Rank(source, 2, torch.bfloat16))
    layer, head = sorted(groups, key=len, reverse=True)
    # The one head of keys and values is repeated, and the vocabulary is padded to 128.
    assert [(each.n, each.k) for each in layer] == [(192, 64), (64, 64), (48, 64), (64, 48)]
    assert head == [LinearSizes(1, 64, 64, False, True)]


def test_the_floor_counts_only_the_experts_in_use(config):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = Source(str(config(model_type="qwen3_moe", **experts))).build("meta", torch.bfloat16)
    whole, table, in_experts = (
        sum(p.nbytes for p in model.parameters()),
        2 * 96 * 64,
        5 * 8 * 3 * 32 * 64 * 2,
    )
    assert bench.weight_bytes(model, 1) == whole - table - 0.75 * in_experts
    assert bench.weight_bytes(model, 999) == pytest.approx(whole - table)


def test_the_plot_shows_losses_and_names_as_text(tmp_path):
    plot.draw(path := tmp_path / "plot.svg", {"a title": {"<b>$x^$": {"one": 1.5, "two": 0.9}}})
    assert {"<b>$x^$", "1.50", "0.90"} <= {*ElementTree.parse(path).getroot().itertext()}


@pytest.fixture
def imagined_gpu(monkeypatch):
    for module in (bench, tune):
        monkeypatch.setattr(module, "require_gpu", lambda what: None)
    monkeypatch.setattr(tune, "card_of", lambda device: HOPPER)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")


def test_what_bench_makes_of_its_timings(imagined_gpu, config, tmp_path, command, monkeypatch):
    monkeypatch.setattr(bench, "copy_bandwidth", lambda: 1.0)
    monkeypatch.setattr(bench, "weight_bytes", lambda model, batch: 50)
    monkeypatch.setattr(bench, "_in_transformers", lambda *args: [[150, 180], [100, 200]])
    result = command("bench", config(), "--batch", 8, 1, "--plot", tmp_path / "plot.png")
    rows = [line.split() for line in result.out.splitlines()[2:4]]
    assert rows == [["1", "150", "100", "1.50x", "50%"], ["8", "180", "200", "0.90x", "25%"]]
    assert result.code == 0 and (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_what_tune_makes_of_its_search(imagined_gpu, config, file, command, monkeypatch):
    def climb(groups, best, seconds):
        for (_, (problem,)), found in zip(groups, (CONFIG, settings.CUBLAS), strict=False):
            best[problem] = found
            yield Round([problem], 1.0, 2.0)

    problems = [replace(PROBLEM, tokens=tokens) for tokens in (16, 32, 64)]
    monkeypatch.setattr(tune, "groups_of", lambda *args: [[each] for each in problems])
    monkeypatch.setattr(tune, "climb", climb)
    monkeypatch.setattr(tune, "settle_ops", lambda *args: Answer("", {}))
    result = command("tune", config())
    assert " ".join(result.out.splitlines()[1].split()) == "1000 x 2000 after a norm 16 32"
    assert result.code == 0
    assert settings.read_table(file) == {problems[0]: CONFIG, problems[1]: settings.CUBLAS}


@pytest.mark.gpu
@pytest.mark.parametrize("host", ["transformers", "vllm"])
def test_bench(host, config, tmp_path, command, capfd):
    pytest.importorskip(host)
    capfd.readouterr()  # vLLM logs as it is imported.
    path = config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=2)
    result = command(
        "bench", path, "--host", host, "--batch", 1, 4, "--json", "--plot", tmp_path / "p.svg"
    )
    assert result.code == 0 and [row["batch"] for row in result.data["rows"]] == [1, 4]
    assert all(row["gain"] > 0.9 and 0 < row["share_of_floor"] < 1.1 for row in result.data["rows"])


@pytest.mark.gpu
@pytest.mark.parametrize("host", ["transformers", "vllm"])
def test_tune(host, config, file, command, capfd):
    pytest.importorskip(host)
    capfd.readouterr()
    path = config(hidden_size=1024, intermediate_size=2048)
    result = command("tune", path, "--host", host, "--seconds", 180, "--tokens", 1, "--json")
    assert result.code == 0 and len(result.data["entries"]) >= 4
    assert result.data["gains"]["fused_linear"]["1"] > 0.9
    with open(result.data["file"]) as stored:
        assert len(json.load(stored)["entries"]) == len(result.data["entries"])
