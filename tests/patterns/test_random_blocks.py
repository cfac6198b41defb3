from collections import Counter

import pytest

from tests.patterns.random_blocks import check_block


@pytest.mark.slow
@pytest.mark.oldest
def test_two_dozen_blocks(subtests):
    sites = Counter()
    for seed in range(24):
        with subtests.test(seed=seed):
            sites += check_block(seed)
    assert len(sites) == 6 and min(sites.values()) >= 5, sites
