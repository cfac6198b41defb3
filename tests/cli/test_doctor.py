"""A sound installation is checked in `tests/vllm/test_installed.py`."""

import pytest

from fusion_passes.cli import doctor


def test_faults_are_named_and_set_the_exit_code(tmp_path, command, monkeypatch):
    (tmp_path / "sm_90.json").write_text("{")
    monkeypatch.setenv("FUSION_PASSES_TUNING", str(tmp_path))
    monkeypatch.setenv("VLLM_PLUGINS", "another")
    monkeypatch.setattr(doctor, "_version", lambda package: "1.0")
    result = command("doctor", "--json")
    checks = result.data["checks"]
    faults = {name: each["detail"] for name, each in checks.items() if each["status"] == "fault"}
    assert result.code == 1 and faults.keys() == {"tuning", "vLLM hook"}
    assert "sm_90.json" in faults["tuning"] and "VLLM_PLUGINS" in faults["vLLM hook"]


@pytest.mark.parametrize(
    ("release", "status", "words"),
    [
        ("5.27.1", "ok", "tested with transformers 5.27.1"),
        ("5.28.0.dev0", "note", "transformers 5.28.0.dev0 is untested"),
        ("5.2.7", "note", "transformers 5.2.7 is untested"),
        (None, "note", "not installed"),
    ],
)
def test_an_untested_transformers_is_named(release, status, words, command, monkeypatch):
    monkeypatch.setattr(doctor, "_version", {"transformers": release}.get)
    result = command("doctor", "--json")
    finding = result.data["checks"]["models"]
    assert result.code == 0 and finding["status"] == status and words in finding["detail"]


def test_an_untested_torch_is_named(command, monkeypatch):
    monkeypatch.setattr(doctor, "_version", {"torch": "2.17.0+cu132"}.get)
    result = command("doctor", "--json")
    finding = result.data["checks"]["compiler"]
    assert result.code == 0 and finding["status"] == "note"
    assert "torch 2.17.0+cu132 is untested" in finding["detail"]


def test_the_installed_releases_are_tested_ones():
    assert doctor._compiler()[0] == doctor._models()[0] == "ok"
