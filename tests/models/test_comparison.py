from dataclasses import replace

import numpy as np
import pytest

from phacobox.constants import CLASS_INDEX, LIMBUS
from phacobox.simulator.renderer import BACKGROUND_LABEL
from phacobox_models.comparison import Measure, ModelComparison, compare_on_frames, score_frame
from phacobox_models.dataset import IGNORED, TrainingExample

PHACO, INJECTOR, BLADE = (CLASS_INDEX[name] for name in ("phaco", "lens_injector", "blade"))


@pytest.fixture(scope="module")
def example(simulated_video):
    script = simulated_video.script
    start_s, end_s = next((a, b) for name, a, b in script.steps if name == "phaco")
    frame = simulated_video.painter.render(script.get_scene((start_s + end_s) / 2))
    return TrainingExample(frame.rgb, frame.labels, {})


def count_errors(segmenter, example, labels):
    tips = {int(x): np.zeros(2) for x in np.unique(labels) if LIMBUS < x < len(CLASS_INDEX)}
    return +score_frame(segmenter, replace(example, labels=labels, tips=tips)).errors


def test_each_kind_of_error_counts_once(segmenter, example):
    labels = example.labels
    assert count_errors(segmenter, example, labels) == {}
    for label, expected in (
        (INJECTOR, {"misnamed": 1}),
        (BACKGROUND_LABEL, {"false": 1}),
        (IGNORED, {}),
    ):
        assert (
            count_errors(segmenter, example, np.where(labels == PHACO, label, labels)) == expected
        )
    labels = labels.copy()
    labels[:10, :10] = BLADE
    assert count_errors(segmenter, example, labels) == {"missed": 1}


def test_model_is_not_better_than_itself(segmenter, example):
    comparison = ModelComparison(1, compare_on_frames(segmenter, segmenter, [example]))
    assert "not measurably better" in str(comparison)
    assert not (comparison.is_better or comparison.is_worse)


@pytest.mark.parametrize(
    ("errors", "iou", "verdict"),
    [(5, 0.89, "is better"), (9, 0.91, "not measurably"), (14, 0.9, "worse"), (5, 0.8, "worse")],
)
def test_winner_improves_one_measure_and_degrades_none(errors, iou, verdict):
    comparison = ModelComparison(2, [Measure("a", 10, errors, -3), Measure("b", 0.9, iou, 0.02)])
    assert verdict in str(comparison)
    assert comparison.is_better == (verdict == "is better")
