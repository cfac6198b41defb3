import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "gfx942"])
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
    assert len(launches) == 13
    for launch in launches:
        assert launch["binary"] > 0
        assert launch["waits"] == (arch in ("sm_90", "sm_100")), launch
        if launch["waits"]:  # Only constant weights may be touched before the wait.
            assert bool(launch["early"]) == (launch["case"] == "gemv on constant weights"), launch
        if arch != "gfx942":
            assert launch["wide"], f"{launch['case']} has no 16-byte loads"
