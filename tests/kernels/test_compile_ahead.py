import json
import os
import subprocess
import sys

import pytest

from fusion_kernels.cards.card import Card
from tests.kernels.compile_ahead import cases

TIGHTEST = ("masked latents", "split gemm", "block gemm")
"""The cases that need the most shared memory, and one with FP8 on tensor cores."""
MAY_READ_EARLY = (
    "gemv on constant weights",
    "few tokens on constant weights",
    "four bits on constant weights",
    "decode with settled tables",
    "decode with its own scan",
    "router",
    "experts singly",
    "4-bit experts",
    "settled states",
)
CHECK_INDICES = ("static cache", "paged cache", "partial mrope")
# Their rows start anywhere, or are read by masks, or are tables of a few entries.
NARROW = ("top-k", "penalties", "routing", "alignment", "experts in blocks")
NARROW += ("short convolution", "sampling", "checked draw", "4-bit experts")
NARROW += ("four bits in half tiles",)  # 32 of a tile's rows are 8 bytes of a thread's 16.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "only"),
    [
        ("sm_90", ()),
        # sm_86 gets the settings of sm_80, with less shared memory.
        pytest.param("sm_86", (), marks=pytest.mark.newest),
        *(pytest.param(x, TIGHTEST, marks=pytest.mark.newest) for x in ("sm_100", "gfx942")),
        *(
            pytest.param(x, (), marks=[pytest.mark.newest, pytest.mark.long])
            for x in ("sm_100", "gfx942")
        ),
        *(pytest.param(x, TIGHTEST, marks=pytest.mark.oldest) for x in ("sm_89", "sm_120")),
    ],
)
def test_every_kernel_compiles(arch, only, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_ahead", arch, *only],
        env={**os.environ, "TRITON_INTERPRET": "0", "TRITON_DEFAULT_FP_FUSION": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    launches = [json.loads(line) for line in done.stdout.splitlines()]
    assert {launch["case"] for launch in launches} == (
        {*only} or {name for name, _, _ in cases(Card(arch))}
    )
    for launch in launches:
        assert launch["binary"] > 0 and launch["fma"]
        assert launch["waits"] == Card(arch).has_pdl, launch
        if launch["waits"] and not launch["merge"]:
            assert launch["case"] in MAY_READ_EARLY or not launch["early"], launch
            assert launch["case"] not in MAY_READ_EARLY[:3] or launch["early"]
        if arch != "gfx942" and launch["case"] != "checked draw":  # Only its last launch asserts.
            assert launch["asserts"] == (launch["case"] in CHECK_INDICES), launch
        is_scan = launch["kernel"] == "mask_ranges_kernel"  # A decode's mask has any length.
        if arch != "gfx942" and launch["case"] not in NARROW and not is_scan:
            assert launch["wide"], f"{launch['case']} has no 16-byte loads"
