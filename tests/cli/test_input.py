"""What every subcommand does with what it is given."""

import json

import pytest
import torch

from fusion_kernels.cards.card import Card
from fusion_passes.cli.main import parser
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
        pytest.param(b"[" * 100_000 + b"]" * 100_000, "nested too deeply", id="deep"),
        pytest.param(
            b'{"model_type": "qwen3", "x": %s}' % (b"[" * 400 + b"]" * 400),
            "nested too deeply",
            id="too deep to copy",
        ),
        (b'{"model_type": "gpt2", "n_head": 0}', "n_head is 0, and must be at least 1"),
        (b'{"model_type": "gpt2", "n_layer": 1e9}', "and the limit is 1024"),
        (b'{"model_type": "llava", "text_config": {"vocab_size": -1}}', "vocab_size is -1"),
        (b'{"model_type": "gemma3", "text_config": {"num_hidden_layers": 9999999999}}', "limit"),
    ],
)
def test_a_broken_config(content, words, tmp_path, command):
    (path := tmp_path / "config.json").write_bytes(content)
    assert_one_line(command("explain", path), 2, words)


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 2, "moe_intermediate_size": 8}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_attention_heads": 3, "num_key_value_heads": 2}, "(3) is no multiple of"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"vocab_size": None}, "vocab_size"),
        ({"num_hidden_layers": 1025}, "num_hidden_layers is 1025, and the limit is 1024"),
        ({"head_dim": 63}, "rotary"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        (EXPERTS | {"num_experts_per_tok": 3}, "(3) is more than the 2 experts"),
    ],
)
@pytest.mark.parametrize("name", ["explain", "verify"])
def test_sizes_that_do_not_fit(name, changes, words, config, command):
    result = command(name, config(**{"num_hidden_layers": 1} | changes))
    assert (result.code, result.out) == (2, "") and words in result.err.splitlines()[-1]
    assert name == "verify" or result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("explain", "--tokens", 131073), "--tokens is 131073, and the limit is 131072"),
        (("explain", "--batch", 64, "--tokens", 4096), "--batch times --tokens is 262144"),
        (("bench", "--batch", 1, 4097), "--batch is 4097, and the limit is 4096"),
        (("bench", "--context", 10**12), "--context is"),
    ],
)
def test_options_beyond_the_limits(arguments, words, config, command):
    assert_one_line(command(arguments[0], config(), *arguments[1:]), 2, words)


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"model_type": "llama"}, True),
        ({"model_type": "llama", "n_embd": 64, "n_layer": 2, "vocab_size": 96}, True),
        ({"model_type": "gemma3", "hidden_size": 64, "num_hidden_layers": 2}, True),
        ({"model_type": "gpt2", "intermediate_size": 64}, True),
        ({"model_type": "llama", "num_hidden_layers": 2}, False),
        ({"model_type": "gpt2", "n_embd": 96}, False),
        ({"model_type": "gpt2", "hidden_size": 96}, False),
        ({"model_type": "gemma3", "text_config": {"hidden_size": 64}}, False),
        ({"model_type": "qwen2_vl", "num_hidden_layers": 2}, False),
    ],
)
def test_default_sizes_come_with_a_warning(settings, warns, tmp_path, capfd):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert bool(Source(str(tmp_path)).warnings) == warns
    assert ("gives none of the sizes" in capfd.readouterr().err) == warns


@pytest.mark.skipif(torch.cuda.is_available(), reason="the weights would go to the GPU")
def test_weights_beyond_the_hosts_memory(config, command):
    assert_one_line(command("verify", config(vocab_size=2**40)), 3, "out of memory: the weights")


def test_an_allocation_that_the_host_refuses(config, command, monkeypatch):
    assert_one_line(command("explain", config(vocab_size=2**50)), 3, "out of memory")
    monkeypatch.setattr("fusion_passes.cli.verify.vary_vectors", lambda _: torch.empty(2**58))
    result = command("verify", config())
    assert result.code == 3 and "out of memory; --layers" in result.err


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
    assert_one_line(command("explain", config(), "--card", "A1000"), 2, "unknown card 'A1000'")
    assert_one_line(command("bench", config(), "--tp", 2, "--host", "vllm"), 2, "only with --host")


@pytest.mark.parametrize(
    ("changes", "ranks", "words"),
    [
        ({}, 4, "num_attention_heads is 2"),
        ({"model_type": "olmo2"}, 2, "q_norm is a norm over the channels of all ranks"),
        ({"model_type": "opt"}, 2, "cannot split"),
        (
            {"model_type": "jamba", "num_experts": 2},
            2,
            "no setting that is known here splits mamba",
        ),
    ],
)
def test_a_model_that_ranks_cannot_share(changes, ranks, words, config, command):
    assert_one_line(command("tune", config(**changes), "--tp", ranks), 2, words)


def test_verify_needs_a_language_model(config, command):
    assert_one_line(command("verify", config(model_type="vit")), 2, "not a causal language model")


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


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ({"torch_dtype": "float16"}, (), "float16"),
        ({"dtype": "float16"}, ("--dtype", "bfloat16"), "bfloat16"),
        ({"dtype": "float32"}, (), "bfloat16"),
        ({}, (), "bfloat16"),
        ({"model_type": "gemma2", "dtype": "float16"}, (), "float16"),
        ({"model_type": "gemma2", "dtype": "float16"}, ("--host", "vllm"), "bfloat16"),
    ],
)
def test_the_dtype_is_the_one_that_the_checkpoint_is_served_in(stored, given, expected, config):
    """Verdicts hold for one dtype, so `tune` must time the one that the host will run."""
    options = parser().parse_args(["tune", str(config(**stored)), *given])
    Source.of(options)
    assert options.dtype == expected


@pytest.mark.parametrize(("kind", "expected"), [("qwen3", "float16"), ("gemma2", "float32")])
def test_vllm_gets_no_bfloat16_on_a_card_without_it(kind, expected, config):
    path = config(model_type=kind, dtype="bfloat16")
    options = parser().parse_args(["explain", str(path), "--host", "vllm"])
    Source.of(options, Card("sm_75"))
    assert options.dtype == expected


def test_a_page_in_a_read_only_folder(config, tmp_path, command, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)  # Root may write anyway.
    result = command("explain", config(), "--html", tmp_path / "page.html")
    assert_one_line(result, 2, "permission denied")
