import pytest

import fusion_passes
from fusion_passes.selection import PASS_NAMES, select


@pytest.mark.parametrize(
    ("passes", "names"),
    [
        (["all"], PASS_NAMES),
        ([], ()),
        ([" QK-Norm rope ", "AddRMSNorm"], ("qk_norm_rope", "add_rms_norm")),
        ("add_rms_norm, qk_norm_rope", ("qk_norm_rope", "add_rms_norm")),
        (["ALL", "-fused-linear"], (*PASS_NAMES[:4], *PASS_NAMES[5:])),
        (["-fused_linear"], (*PASS_NAMES[:4], *PASS_NAMES[5:])),
        (["fusion_passes:QKNormRopeFusionPass", "qk_norm_rope"], ("qk_norm_rope",)),
    ],
)
def test_names(passes, names):
    assert select(passes).names == names


def test_an_unknown_name_lists_the_valid_ones_and_the_nearest():
    with pytest.raises(ValueError, match="'qk_nrom_rope'; the nearest is 'qk_norm_rope'") as error:
        fusion_passes.backend(["qk_nrom_rope"])
    assert all(name in str(error.value) for name in PASS_NAMES)


@pytest.mark.parametrize(
    ("passes", "error", "message"),
    [
        ([3], TypeError, "not 3"),
        (None, TypeError, "must be a list"),
        ([""], ValueError, "unknown pass ''"),
        (["no.such.module:Rule"], ValueError, "cannot load the pass .* No module named 'no'"),
        (["fusion_passes:Missing"], ValueError, "no attribute 'Missing'"),
    ],
)
def test_bad_entries(passes, error, message):
    with pytest.raises(error, match=message):
        select(passes)
