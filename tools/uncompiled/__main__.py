"""Trace the first layers of each architecture that vLLM does not compile, with no GPU.

    python -m tools.uncompiled [ARCHITECTURE ...]

It updates `tools/results/uncompiled.jsonl` and the table of `docs/uncompiled.md`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools import cpu_host

with tempfile.TemporaryDirectory() as folder:
    paths = [str(cpu_host.PLATFORM), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, **cpu_host.variables(Path(folder))}
    environment |= {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": "1"}
    environment |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tools.uncompiled.sweep", folder, *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=environment).returncode)
