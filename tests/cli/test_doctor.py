"""A sound installation is checked in `tests/vllm/test_installed.py`."""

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
