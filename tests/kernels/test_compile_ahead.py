import json
import os
import subprocess
import sys

import pytest

SHARED_MEMORY = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "sm_100": 99 * 1024, "gfx942": 64 * 1024}
"""The least that a card which gets the same settings has."""
MAY_READ_EARLY = (
    "gemv on constant weights",
    "decode with settled tables",
    "decode with its own scan",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch",
    [
        "sm_90",
        *(pytest.param(arch, marks=pytest.mark.newest) for arch in ("sm_80", "sm_100", "gfx942")),
    ],
)
def test_every_kernel_compiles(arch, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_ahead", arch],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    launches = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(launches) == 31 + (arch == "sm_90")  # There, a product is split.
    for launch in launches:
        assert launch["binary"] > 0
        assert launch["waits"] == (arch in ("sm_90", "sm_100")), launch
        if launch["waits"] and not launch["merge"]:
            assert launch["case"] in MAY_READ_EARLY or not launch["early"], launch
            assert launch["case"] != MAY_READ_EARLY[0] or launch["early"]
        if launch["case"] != "split gemm":  # Its settings are given, and are Hopper's.
            assert launch["shared"] <= SHARED_MEMORY[arch], launch
        if arch != "gfx942":
            assert launch["wide"], f"{launch['case']} has no 16-byte loads"
