"""What every subcommand does with what it is given."""

import json

import pytest
import torch

from fusion_passes.cli.models import Source


def assert_one_line(result, code, words):
    assert (result.code, result.out) == (code, "")
    assert result.err.count("\n") == 1 and words in result.err, result.err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"model_type": "qwen3",', "is not JSON: Expecting"),
        (b"", "is not JSON"),
        (b"\x80\x81\x82\x83", "is not JSON"),
        (b"[1]", "it has no model_type"),
        (b'{"model_type": "no_such_kind"}', "no_such_kind"),
        (b'{"model_type": "qwen3", "hidden_size": "wide"}', "hidden_size"),
        (b'{"model_type": "vit"}', "is not a causal language model"),
    ],
)
def test_a_broken_config(content, words, tmp_path, command):
    (path := tmp_path / "config.json").write_bytes(content)
    assert_one_line(command("explain", path), 2, words)


def test_a_missing_model(tmp_path, command):
    assert_one_line(command("explain", tmp_path / "absent"), 2, "absent does not exist")
    assert_one_line(command("verify", tmp_path), 2, "config.json: No such file")
    result = command("tune", tmp_path / "absent", "--json")
    assert result.code == 2 and "does not exist" in result.data["error"]


def test_bad_options_fail_before_any_work(config, tmp_path, command):
    assert_one_line(
        command("explain", config(), "--passes", "atention"), 2, "nearest is 'attention'"
    )
    assert_one_line(command("explain", config(), "--html", tmp_path / "a/b"), 2, "cannot write")
    assert_one_line(command("bench", config(), "--plot", "plot.txt"), 2, "must end in one of")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has one")
@pytest.mark.parametrize("name", ["bench", "tune"])
def test_no_gpu(name, config, command):
    assert_one_line(command(name, config()), 3, f"{name} needs a GPU")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding, config, tmp_path):
    path = config()
    expected = Source(str(path)).config.to_diff_dict()
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert Source(str(path)).config.to_diff_dict() == expected
    assert Source(str(tmp_path)).config.to_diff_dict() == expected


def test_remote_code_runs_only_when_trusted(tmp_path, command, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    mark = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"from transformers import PretrainedConfig\nopen({str(mark)!r}, 'w').close()\n"
        "class Own(PretrainedConfig):\n    model_type = 'own'\n"
    )
    settings = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert_one_line(command("explain", tmp_path), 2, "--trust-remote-code runs it")
    assert not mark.exists()
    assert type(Source(str(tmp_path), trust_remote_code=True).config).__name__ == "Own"
    assert mark.exists()
