"""A stand-in for NVIDIA's driver, to which vLLM and Humming link. No call of it succeeds."""

import subprocess
from pathlib import Path

DRIVER = "libcuda.so.1"
_CALLS = (
    *("cuDriverGetVersion", "cuGetProcAddress_v2", "cuPointerGetAttribute"),
    *("cuTensorMapEncodeTiled", "cuGetErrorName", "cuGetErrorString"),
    *("cuCtxGetCurrent", "cuCtxGetDevice", "cuCtxPopCurrent_v2", "cuCtxPushCurrent_v2"),
    *("cuDeviceGet", "cuDeviceGetAttribute", "cuDeviceGetName"),
    *("cuDevicePrimaryCtxRelease_v2", "cuDevicePrimaryCtxRetain"),
    *("cuModuleGetFunction", "cuModuleLoadData", "cuModuleUnload"),
    *("cuFuncSetAttribute", "cuLaunchKernelEx"),
)


def build_stand_in(folder: Path, compiler: str) -> Path:
    source = "".join(f"int {name}(void) {{ return 1; }}\n" for name in _CALLS)
    command = [compiler, "-shared", "-x", "c", "-", f"-Wl,-soname,{DRIVER}", "-o", DRIVER]
    subprocess.run(command, input=source, text=True, check=True, cwd=folder)
    return folder / DRIVER
