"""The environment in which vLLM's CUDA wheel runs on the CPU, with `tests/vllm/host`."""

import subprocess
from pathlib import Path

PLATFORM = Path(__file__).parents[1] / "tests/vllm/host"
"""It must be on `PYTHONPATH`."""


def variables(folder: Path) -> dict[str, str]:
    """Builds a library in `folder` that stands in for the CUDA driver."""
    driver = folder / "libcuda.so.1"
    symbols = ("cuGetProcAddress_v2", "cuPointerGetAttribute", "cuTensorMapEncodeTiled")
    source = "".join(f"int {symbol}(void) {{ return 1; }}\n" for symbol in symbols)
    command = ["gcc", "-shared", "-x", "c", "-", "-Wl,-soname,libcuda.so.1", "-o", str(driver)]
    subprocess.run(command, input=source, text=True, check=True)
    # Without the latter, vLLM takes the lack of a Triton driver for a fault.
    return {"FUSION_TEST_DRIVER": str(driver), "CUDA_VISIBLE_DEVICES": ""}
