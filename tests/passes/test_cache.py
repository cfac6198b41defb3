"""Several processes, and several passes, on one Inductor cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor.utils import fresh_cache

import fusion_kernels
import fusion_passes
import fusion_patterns
from fusion_passes.cache_key import identify
from fusion_passes.pipeline import Pipeline

PROGRAM = """
import json, torch, fusion_passes
backend = fusion_passes.backend(force=True)
def function(x, weight):
    norm = lambda x: torch.nn.functional.rms_norm(x, (8,), weight)
    return norm(x + x), norm(x + weight)
torch.compile(function, backend=backend)(torch.randn(2, 8), torch.randn(8))
print(json.dumps([backend.pipeline.seconds > 0, backend.report.to_json()]))
"""


@pytest.fixture
def packages(tmp_path):
    """A copy of our source, which a process that starts in it imports."""
    for package in (fusion_kernels, fusion_patterns, fusion_passes):
        shutil.copytree(Path(package.__file__).parent, tmp_path / package.__name__)
    return tmp_path


def run(program, folder):
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache")}
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).splitlines()[-1]


def touch(file):
    file.write_text(file.read_text() + "\n")


@pytest.mark.slow
@pytest.mark.oldest
def test_a_hit_runs_no_rule_and_keeps_the_report_and_a_changed_kernel_misses(packages):
    ran, cold = json.loads(run(PROGRAM, packages))
    report = fusion_passes.Report.from_json(cold)
    assert ran and report.counts == {"add_rms_norm": 1} and len(report.skipped) == 1
    assert json.loads(run(PROGRAM, packages)) == [False, cold]
    touch(packages / "fusion_kernels/norm/add_rms_norm.py")
    assert json.loads(run(PROGRAM, packages)) == [True, cold]


def compile_with(**how):
    def function(x, weight):
        return torch.nn.functional.rms_norm(x + x, (8,), weight)

    torch.compiler.reset()
    torch.compile(function, **how)(torch.ones(2, 8), torch.ones(8))


@pytest.mark.slow
def test_a_hit_keeps_the_report_of_two_equal_passes_in_a_row():
    with fresh_cache():
        for is_hit in (False, True):
            own, backend = Pipeline(force=True), fusion_passes.backend(force=True)
            compile_with(backend=backend, options={"post_grad_custom_post_pass": own})
            assert (own.seconds == 0) == is_hit
            assert own.report.counts + backend.report.counts == {"add_rms_norm": 1}


@pytest.mark.slow
@pytest.mark.parametrize("cached", [True, False])
def test_equal_passes_report_only_their_own_graphs(cached):
    first, second, unused = (Pipeline(force=True) for _ in range(3))
    backend, one_site = fusion_passes.backend(force=True), {"add_rms_norm": 1}
    with fresh_cache(), torch._inductor.config.patch(fx_graph_cache=cached):
        compile_with(options={"post_grad_custom_post_pass": first})
        assert not unused.report.counts
        compile_with(options={"post_grad_custom_post_pass": second})
        compile_with(backend=backend)
    assert (second.seconds == 0) == cached
    assert backend.report.counts == first.report.counts == second.report.counts == one_site


@pytest.mark.newest
def test_every_source_file_enters_the_key(packages):
    program = "from fusion_passes.cache_key import cache_key; print(cache_key())"
    keys = [run(program, packages)]
    assert run(program, packages) == keys[0]
    for file in ("kernels/runtime/op.py", "kernels/tables/sm_90.json", "patterns/idioms/gate.py"):
        touch(packages / f"fusion_{file}")
        keys.append(run(program, packages))
    assert len(set(keys)) == 4


class Rule:
    def __init__(self, setting):
        self.setting = setting

    def register(self, pm_pass):
        pass


def test_every_option_enters_the_key():
    options = [(["all"],), (["all"], True), (["-fused_linear"],), ([Rule(1)],), ([Rule(2)],)]
    keys = [Pipeline(*arguments).uuid() for arguments in options]
    assert len(set(keys)) == len(keys)
    assert keys == [Pipeline(*arguments).uuid() for arguments in options]


def test_a_pass_that_cannot_be_identified_never_hits():
    def anonymous(graph):
        pass

    assert identify(anonymous) != identify(anonymous)
