"""On real surgery, through the shipped network. tools/flags/evaluate.py is the full measurement."""

import pytest
from tools.flags.evaluate import find_routine_flags, run_synthetic_trials

from phacobox.surgery.complications.kinds import KINDS


def test_routine_surgery_raises_no_flag(real_data, segmenter):
    assert {name: flags for name, flags in find_routine_flags(real_data, segmenter) if flags} == {}


@pytest.mark.parametrize("kind", KINDS)
def test_signs_drawn_into_real_frames_are_flagged(real_data, segmenter, kind):
    assert sum(found for found, _ in run_synthetic_trials(real_data, kind, 6, segmenter)) >= 5
