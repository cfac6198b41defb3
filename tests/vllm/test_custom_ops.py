import subprocess
import sys

import pytest


@pytest.mark.slow
def test_vllms_cuda_ops_are_raised(environment):
    command = [sys.executable, "-m", "tests.vllm.custom_ops"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("all agree\n"), done.stderr[-4000:]
