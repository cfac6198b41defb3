import json
import sys
from dataclasses import dataclass

import pytest

from fusion_kernels.cards import tuning_file
from fusion_kernels.linear import config as settings
from fusion_passes.cli.main import main

TINY = {
    "model_type": "qwen3",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 5,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 96,
    "initializer_range": 0.12,
}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def data(self):
        return json.loads(self.out)


@pytest.fixture
def command(capfd):
    def run(*arguments):
        code = main([*map(str, arguments)])
        sys.stdout.flush()
        return Result(code, *capfd.readouterr())

    return run


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (path := tmp_path / "config.json").write_text(json.dumps(TINY | changes, indent=1))
        return path

    return write


def new_process():
    settings.table.cache_clear()
    settings.users_tables.cache_clear()
    tuning_file.users_verdicts.cache_clear()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_PASSES_TUNING", str(tmp_path / "tuning"))
    new_process()
    yield tmp_path / "tuning" / "sm_90.json"
    new_process()
