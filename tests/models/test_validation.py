from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
from tools.accuracy.lens_states import infer_lens_state
from tools.accuracy.validation import score_examples

from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import Segmenter
from phacobox_models import dataset


def test_frames_of_one_eye_stay_on_one_side_of_the_split():
    for pair in (("dark-022", "dark-023"), ("light-145", "light-146")):
        assert len({dataset.is_validation_surgery(f"chicago-{name}") for name in pair}) == 1
    assert sum(dataset.is_validation_surgery(f"chicago-dark-{n:03}") for n in range(216)) == 72


@pytest.mark.parametrize(
    ("time_s", "expected"),
    [(10, "cataract"), (150, "cataract"), (195, None), (250, "empty"), (305, None), (400, "iol")],
)
def test_lens_state_follows_the_timeline(time_s, expected):
    uses = {"phacoemulsifier handpiece": [100, 140, 150, 200], "implant injector": [300, 310]}
    assert infer_lens_state(time_s, uses) == expected
    assert infer_lens_state(time_s, defaultdict(list)) is None


def test_scores_count_an_unlabelled_instrument_as_false():
    example = next(example for example in dataset.simulate_examples(1, 8) if example.tips)
    segment = partial(segment_image, segmenter=Segmenter())
    report = str(score_examples([example] * 3, segment, {}))
    assert "Frames with a false instrument: 0.000" in report
    assert "Instruments rightly named: 1.000" in report
    report = str(score_examples([replace(example, tips={})] * 3, segment, {}))
    assert "Frames with a false instrument: 1.000" in report
