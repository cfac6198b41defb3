"""The package as users install it, away from this checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from tests.families import tiny_model
from tests.vllm.test_on_cpu import assert_agrees, generate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="it runs vLLM as set up for the CPU"),
]
PROGRAM = """
import pathlib, sys, torch, fusion_kernels, fusion_passes, fusion_patterns
from fusion_kernels.linear.config import table
for package in (fusion_kernels, fusion_passes, fusion_patterns):
    assert package.__file__.startswith(sys.argv[1])
assert table("sm_90") and pathlib.Path(sys.argv[1], "fusion_passes/cli/page.css").is_file()
x, y = torch.randn(2, 3, 16)
def function(x, y):
    return torch.nn.functional.rms_norm(x + y, (16,), eps=1e-6)
torch.testing.assert_close(torch.compile(function, backend="fusion_passes")(x, y), function(x, y))
assert fusion_passes.default_backend.report.counts == {"add_rms_norm": 1}
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def pip(command, *arguments):
    run(
        sys.executable,
        "-m",
        "pip",
        command,
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        *arguments,
    )


@pytest.fixture
def sources(tmp_path, pytestconfig):
    """A copy, since a build leaves files behind."""
    root, copy = pytestconfig.rootpath, tmp_path / "sources"
    for folder in ("fusion_passes", "kernels", "patterns"):
        shutil.copytree(root / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(root / file, copy)
    return copy


def check_installation(site, tmp_path, environment, root):
    paths = [str(site), str(root / "examples"), environment["PYTHONPATH"]]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    options = {"env": environment, "cwd": tmp_path}
    run(sys.executable, "-c", PROGRAM, site, **options)
    checks = json.loads(run(site / "bin/fusion-passes", "doctor", "--json", **options))["checks"]
    assert checks["backend"]["status"] == checks["vLLM hook"]["status"] == "ok"


@pytest.mark.oldest
def test_a_wheel_and_the_example_in_vllm(sources, tmp_path, environment, pytestconfig, monkeypatch):
    pip("wheel", "--wheel-dir", tmp_path, sources)
    pip("install", "--target", site := tmp_path / "site", *tmp_path.glob("*.whl"))
    check_installation(site, tmp_path, environment, pytestconfig.rootpath)

    monkeypatch.chdir(tmp_path)
    model = tiny_model("arcee", 1, torch.float16, head_dim=32, max_position_embeddings=64)
    model.save_pretrained(folder := tmp_path / "model")
    passes = {"custom_passes": ["qk_norm_rope", "relu_squared:ReluSquared"]}
    result = generate(folder, environment, passes)
    assert_agrees(result, model)
    assert result.summary == "fused: qk_norm_rope x1, relu_squared x1"


@pytest.mark.newest
def test_a_git_url(sources, tmp_path, environment, pytestconfig):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=sources)
    pip("install", "--target", site := tmp_path / "site", f"git+{sources.as_uri()}")
    check_installation(site, tmp_path, environment, pytestconfig.rootpath)
