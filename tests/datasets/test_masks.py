import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from phacobox.datasets.coco_reader import decode_mask
from phacobox.datasets.masks import LABELS, apply_occlusion, decode_runs, encode_mask, encode_runs


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=70)))
def test_mask_round_trips_through_both_encodings(mask):
    assert (decode_runs(encode_runs(mask), mask.shape[::-1]) == mask).all()
    assert (decode_mask(encode_mask(mask), mask.shape) == mask).all()


@given(st.dictionaries(st.sampled_from(LABELS), arrays(bool, (4, 5))))
def test_apply_occlusion_is_idempotent(masks):
    """Or a frame that came back untouched from an export would count as corrected."""
    once, empty = apply_occlusion(masks), np.zeros((4, 5), bool)
    assert {n: m.tolist() for n, m in apply_occlusion(once).items()} == {
        n: m.tolist() for n, m in once.items()
    }
    assert not (once.get("pupil", empty) & ~once.get("limbus", empty)).any()
    assert not (once.get("limbus", empty) & masks.get("phaco", empty)).any()
