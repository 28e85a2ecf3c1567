"""The exported graphs and our tracker against the reference implementation, at the same size."""

import numpy as np
import pytest
from tests.flag_fixtures import fetch_real_models, make_simulated_eye
from tests.vision.signs.test_signs import make_eye_crop

from phacobox.constants import PUPIL
from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.util.geometry import Box
from phacobox.vision.sam import FLOAT, INT8, SAM_PX, SamModel, SamPrompt
from phacobox.vision.sam_tracker import RECENT_MEMORIES, SamTracker
from phacobox.vision.signs.sam_refinement import (
    CROP_SIZE,
    MIN_AGREEMENT_IOU,
    SamRefiner,
    blend_masks,
    compute_iou,
)

FRAMES = RECENT_MEMORIES + 3  # enough for the memory to fill and start forgetting
CLICKS = SamPrompt([(215, 235), (290, 225)], [(30, 30)])


@pytest.fixture(scope="module")
def folder(request):
    return fetch_real_models(request.config) / "sam2.1-tiny"


@pytest.fixture(scope="module")
def film():
    script, painter = Scenario(3), EyeRenderer(3, (SAM_PX, SAM_PX))
    return [painter.render(script.get_scene(55 + index / 2)) for index in range(FRAMES)]


@pytest.fixture(scope="module")
def reference_logits(film):
    pytest.importorskip("transformers")
    from tools.flags.reference import track_with_reference

    return list(track_with_reference([x.rgb for x in film], [CLICKS], SAM_PX))


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "least_iou"), [(FLOAT, 0.998), (INT8, 0.98)])
def test_tracking_matches_the_reference(folder, film, reference_logits, precision, least_iou):
    sam = SamModel(folder, precision=precision)
    tracker = SamTracker(sam, sam.encode_image(film[0].rgb), CLICKS)
    found = [tracker.prediction] + [tracker.update(sam.encode_image(x.rgb)) for x in film[1:]]
    overlaps = [
        compute_iou(x.logits > 0, y[0] > 0) for x, y in zip(found, reference_logits, strict=True)
    ]
    errors = [np.abs(x.logits - y[0]).mean() for x, y in zip(found, reference_logits, strict=True)]
    print(precision, "least IoU", min(overlaps), "mean logit error", max(errors))
    assert min(overlaps) >= least_iou
    assert precision == INT8 or max(errors) < 0.05  # the reference keeps its memory in bfloat16
    assert compute_iou(found[-1].render_mask((SAM_PX, SAM_PX)), film[-1].labels == PUPIL) > 0.8
    assert len(tracker._memories) == RECENT_MEMORIES


@pytest.mark.slow
def test_prompts_work_at_any_aspect_ratio(folder):
    sam, eye = SamModel(folder), make_simulated_eye()
    embedding = sam.encode_image(eye.rgb)
    y, x = np.nonzero(eye.pupil)
    boxed = sam.predict_mask(embedding, SamPrompt(box=Box(x.min(), y.min(), np.ptp(x), np.ptp(y))))
    assert compute_iou(boxed.render_mask(embedding.size), eye.pupil) > 0.9
    choices = sam.predict_alternatives(embedding, (300, 200))
    assert max(compute_iou(found.render_mask(embedding.size), eye.pupil) for found in choices) > 0.9


@pytest.mark.slow
def test_a_tracker_is_kept_until_it_drifts_from_yolact(folder):
    sam, view = SamModel(folder), make_eye_crop(make_simulated_eye(size=CROP_SIZE))
    refiner, embedding = SamRefiner(sam), sam.encode_image(view.rgb)
    refiner.track_anatomy(view, embedding)
    first = dict(refiner._trackers)
    refiner.track_anatomy(view, embedding)
    assert refiner._trackers == first
    refiner._trackers["pupil"] = first["limbus"]
    assert (
        compute_iou(refiner.track_anatomy(view, embedding)["pupil"], view.pupil) > MIN_AGREEMENT_IOU
    )


def test_blend_follows_the_weight_and_ignores_other_objects():
    radius = np.hypot(*(np.indices(CROP_SIZE) - 160))
    small, middle, large, other = ((radius < px).view(np.uint8) for px in (100, 103, 106, 50))
    assert compute_iou(blend_masks(small, large, 0.5), middle) > 0.99
    assert (blend_masks(small, large, 1) == large).all()
    assert (blend_masks(small, other, 1) == small).all()


def test_a_missing_graph_is_named(tmp_path):
    with pytest.raises(InputError, match="encoder"):
        SamModel(tmp_path)
