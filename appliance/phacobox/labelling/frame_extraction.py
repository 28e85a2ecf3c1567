"""Extracts frames from stored cases, with the model's masks as draft labels."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.errors import InputError
from phacobox.labelling import frame_store as frames
from phacobox.labelling.frame_selection import find_candidates, select_frames
from phacobox.labelling.frame_store import JPEG_QUALITY, FrameStore, StoredFrame, encode_masks
from phacobox.storage.labels import FrameLabel
from phacobox.video.images import encode_jpeg
from phacobox.video.seek import make_interval_reader
from phacobox.vision.segmenter import Segmenter

UNCERTAINTY_THRESHOLD = 0.35
MAX_GAP_S = 60.0  # Between frames.


def propose_frames(
    frame_store: FrameStore, case_ids: Sequence[str], count: int, segmenter: Segmenter
) -> list[StoredFrame]:
    """Return fewer than `count` if the remaining frames resemble those already selected."""
    frames.require_frame_capacity(existing := frame_store.list_frames(), count)
    existing_times_s = defaultdict(list)
    for frame in existing:
        existing_times_s[frame.owner].append(frame.label.time_s)
    cases = {}
    for case_id in case_ids:
        with suppress(InputError, FileNotFoundError):
            observations = frame_store.store.get_case_directory(case_id).load_observations()
            if observations and len(observations.frames):
                cases[case_id] = find_candidates(observations.frames)
    class_counts = Counter(name for frame in existing for name in frame.label.masks)
    proposed = []
    for case_id, time_s, uncertainty, instrument in select_frames(
        cases, existing_times_s, class_counts, count
    ):
        why = "doubt" if uncertainty >= UNCERTAINTY_THRESHOLD else instrument or "variety"
        with suppress(InputError, FileNotFoundError):  # The case or its video was just deleted.
            proposed.append(extract_frame(frame_store, case_id, time_s, segmenter, why))
    return proposed


def extract_frame(
    frame_store: FrameStore, case_id: str, time_s: float, segmenter: Segmenter, why: str = ""
) -> StoredFrame:
    """Store the first frame at or after `time_s`, without black bars."""
    video = frame_store.store.get_case_directory(case_id).find_video()
    read_interval = video and make_interval_reader([video], [0.0])
    if not read_interval or not (frame := next(read_interval(time_s, time_s + MAX_GAP_S), None)):
        raise InputError("this case has no video at that time")
    analysis = FrameAnalyser(segmenter).analyse_frame(frame)
    box = analysis.content_box
    size = frames.compute_stored_size(box.size)
    masks = {name: x.shape.render_mask(box, size) for name, x in analysis.detections.items()}
    label = FrameLabel(size=size, why=why, time_s=frame.time_s, shown=box, frame_size=frame.size)
    label.masks = encode_masks(masks)
    return frame_store.add_frame(case_id, label, encode_jpeg(frame.to_rgb(size, box), JPEG_QUALITY))
