"""The environment in which vLLM's CUDA wheel runs on the CPU, with `tests/vllm/host`."""

from pathlib import Path

from fusion_passes.cli.in_vllm.driver import build_stand_in

PLATFORM = Path(__file__).parents[1] / "tests/vllm/host"
"""It must be on `PYTHONPATH`."""


def variables(folder: Path) -> dict[str, str]:
    """Builds a library in `folder` that stands in for the CUDA driver."""
    driver = build_stand_in(folder, "gcc")
    # Without the latter, vLLM takes the lack of a Triton driver for a fault.
    return {"FUSION_TEST_DRIVER": str(driver), "CUDA_VISIBLE_DEVICES": ""}
