import json
from xml.etree import ElementTree

import pytest
import torch

from fusion_kernels.hardware import HOPPER
from fusion_kernels.linear import config as settings
from fusion_kernels.linear.config import LinearConfig, Problem
from fusion_passes.cli import bench, plot, tune
from fusion_passes.cli.models import Source
from fusion_passes.cli.outcome import Failure
from fusion_passes.pipeline import Pipeline

PROBLEM, CONFIG = Problem(16, 1000, 2000, False, True), LinearConfig("gemm", 64, 128, 4, 3)


def new_process():
    settings.table.cache_clear()
    settings.users_tables.cache_clear()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_PASSES_TUNING", str(tmp_path / "tuning"))
    new_process()
    yield tmp_path / "tuning" / "sm_90.json"
    new_process()


def test_settings_add_up_take_effect_and_change_the_cache_key(file):
    before, other = Pipeline().uuid(), Problem(1, 8, 8, False, False)
    assert settings.linear_config(PROBLEM, HOPPER) == settings.CUBLAS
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
        ('"version": 1', '"version": 2', "cannot read version 2"),
        ("]}", "", "Expecting"),
        ('"entries"', '"rows"', "not a launch table"),
        ('"block_n": 64', '"block_n": 48', "entry 1 has settings that no kernel takes"),
        ('"block_n": 64', '"block_n": "64"', "entry 1 has settings that no kernel takes"),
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
    assert layer == [Problem(16, *each) for each in shapes]
    assert head == [Problem(16, 96, 64, False, True)]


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


@pytest.mark.gpu
@pytest.mark.parametrize("host", ["transformers", "vllm"])
def test_bench(host, config, tmp_path, command):
    pytest.importorskip(host)
    path = config(hidden_size=1024, intermediate_size=3072, num_hidden_layers=2)
    result = command(
        "bench", path, "--host", host, "--batch", 1, 4, "--json", "--plot", tmp_path / "p.svg"
    )
    assert result.code == 0 and [row["batch"] for row in result.data["rows"]] == [1, 4]
    assert all(row["gain"] > 0.9 and 0 < row["share_of_floor"] < 1.1 for row in result.data["rows"])


@pytest.mark.gpu
def test_tune(config, file, command):
    path = config(hidden_size=1024, intermediate_size=2048)
    result = command("tune", path, "--seconds", 60, "--tokens", 1, "--json")
    assert result.code == 0 and len(result.data["entries"]) >= 4
    with open(result.data["file"]) as stored:
        assert len(json.load(stored)["entries"]) == len(result.data["entries"])
