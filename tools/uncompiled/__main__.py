"""Trace the first layers of each architecture that vLLM does not compile, with no GPU.

It updates `tools/results/uncompiled.jsonl` and the table of `docs/uncompiled.md`.
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from tools import cpu_host

parser = argparse.ArgumentParser(prog="python -m tools.uncompiled", description=__doc__)
parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help="default: all")
names = parser.parse_args().names
with tempfile.TemporaryDirectory() as folder:
    # These are read on import, and so is the platform.
    os.environ.update(cpu_host.variables(Path(folder)), TRITON_INTERPRET="1")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", FLASHINFER_NO_DOWNLOAD="1")
    os.environ.update(FLASHINFER_CUDA_ARCH_LIST="9.0a", FLASHINFER_WORKSPACE_BASE=folder)
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    importlib.import_module("tools.uncompiled.hopper").install()
    importlib.import_module("tools.uncompiled.sweep").main(Path(folder), names)
