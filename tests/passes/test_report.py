from collections import Counter

import pytest

from fusion_passes import Report, Skip

VERSION_1 = (
    '{"version": 1, "counts": {"mine": 1, "qk_norm_rope": 27}, "skipped": ['
    '{"pass_name": "qk_norm_rope", "reason": "why", "node": "add_3", "source": "model.py:7"}, '
    '{"pass_name": "qk_norm_rope", "reason": "why", "node": "add_9", "source": "model.py:7"}]}'
)


def test_version_1_opens_and_is_what_is_written():
    skips = [Skip("qk_norm_rope", "why", node, "model.py:7") for node in ("add_3", "add_9")]
    report = Report(Counter(mine=1, qk_norm_rope=27), skips)
    assert Report.from_json(VERSION_1) == Report.from_json(f"\ufeff{VERSION_1}\r\n") == report
    assert report.to_json() == VERSION_1


def test_the_text_groups_equal_reasons():
    assert str(Report.from_json(VERSION_1)).splitlines() == [
        "fused: qk_norm_rope x27, mine x1",
        "skipped qk_norm_rope x2: why [model.py:7]",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not a fusion-passes report"), ("[]", "not a fusion"), ('{"version": 2}', "version 2")],
)
def test_other_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        Report.from_json(text)
