import random
from datetime import date, datetime, time, timedelta

import numpy as np
import pytest

from phacobox.config.privacy import PrivacySettings

FIRST_DAY = date(2026, 1, 1)


def rasterise_regions(regions):
    grid = np.zeros((16, 16), bool)
    for left, top, width, height in (np.int_(np.multiply(region, 8)) for region in regions):
        grid[top : top + height, left : left + width] = True
    return grid


@pytest.mark.parametrize("seed", range(20))
def test_what_was_blanked_in_a_case_stays_blanked_however_the_regions_change(seed):
    rng, privacy, ever = random.Random(seed), PrivacySettings(), {}
    choices = [tuple(rng.randint(1, 4) / 8 for _ in range(4)) for _ in range(6)]
    for day in (FIRST_DAY + timedelta(step // 2) for step in range(30)):
        marked = rng.sample(choices, rng.randint(0, 3))
        privacy = PrivacySettings(
            blank_regions=marked, former_regions=privacy.compute_former_regions(marked, day)
        )
        ever.setdefault(datetime.combine(day, time(23, 59)).astimezone(), rasterise_regions([]))
        ever.setdefault(None, rasterise_regions([]))
        for started_at, before in ever.items():
            ever[started_at] = rasterise_regions(privacy.get_regions(started_at))
            assert (ever[started_at] >= before).all()
        tomorrow = datetime.combine(day + timedelta(1), time(0)).astimezone()
        assert privacy.get_regions(tomorrow) == marked
    assert len(privacy.former_regions) <= len(choices)


def test_a_region_that_is_only_made_larger_leaves_no_former_one():
    privacy = PrivacySettings(blank_regions=[(0.1, 0.1, 0.2, 0.2)])
    assert privacy.compute_former_regions([(0, 0.1, 0.5, 0.2)], FIRST_DAY) == []
