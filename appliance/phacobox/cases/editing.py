"""Splits, merges and promotes cases. Each function returns at once and queues the video work.

The new cases replace the old ones in one transaction.
"""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path

from phacobox.config.loader import load_config
from phacobox.errors import InputError
from phacobox.storage.annotations import ANNOTATIONS_FILE, CaseAnnotations, StepAnnotation
from phacobox.storage.case import CASE_FILE, VIDEO_FILE, Case, CaseAlert, SourcePart, SplitOrigin
from phacobox.storage.case_directory import REVIEWED_IMAGES_DIRECTORY, CaseDirectory
from phacobox.storage.disk_space import require_disk_space
from phacobox.storage.job_queue import ANALYSIS_JOBS
from phacobox.storage.labels import copy_labels
from phacobox.storage.store import Store
from phacobox.surgery.observations import Observations, merge_observations, slice_observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.util.files import write_file
from phacobox.util.ids import generate_id
from phacobox.video.reader import MAX_CASE_DURATION_S
from phacobox.video.seek import find_split_time

MIN_SPLIT_DURATION_S = 1.0
TIME_TOLERANCE_S = 1e-3
SEVERAL_OPERATIONS_WARNING = "The file had several operations. Check this cut, and the patient."
# Undated cases sort by `stored_at_s`. This keeps four hours within the 1 ms between two imports.
STORAGE_TIME_PER_VIDEO_S = 5e-8


def split_case(store: Store, case_id: str, at_s: float) -> tuple[str, str]:
    """Cut within a second of `at_s`. The later case starts without the patient's details."""
    with store.lock_case(case_id) as directory:
        case = _load_editable_case(store, directory)
        if (cut_s := _find_cut_time(directory, case, at_s)) is None:
            raise InputError(f"a split needs {MIN_SPLIT_DURATION_S:g} s of video on either side")
        first_id, second_id = _replace_with_slices(store, directory, [cut_s], generate_id())
    return first_id, second_id


def split_operations(store: Store, case_id: str) -> list[str]:
    """Cut an import where analysis found later operations. The first keeps `case_id`."""
    with store.lock_case(case_id) as directory:
        case, observations = _load_editable_case(store, directory), directory.load_observations()
        starts_s = observations.later_case_starts_s if observations else []
        cuts_s = {_find_cut_time(directory, case, start_s) for start_s in starts_s}
        return _replace_with_slices(
            store, directory, sorted(filter(None, cuts_s)), case_id, SEVERAL_OPERATIONS_WARNING
        )


def merge_cases(store: Store, first_id: str, second_id: str) -> str:
    """Append the second case to the first. Either may be footage."""
    if first_id == second_id:
        raise InputError("a case cannot be merged with itself")
    with ExitStack() as stack:
        ids = [first_id, second_id]
        locked = {id: stack.enter_context(store.lock_case(id)) for id in sorted(ids)}
        sources = [locked[id] for id in ids]
        first, second = (_load_editable_case(store, source) for source in sources)
        case, annotations = _merge_case_records(first, second), _merge_annotations(*sources)
        parts = [
            slice_observations(observations, -math.inf, math.inf, shift_s)
            for source, shift_s in zip(sources, (0.0, first.duration_s), strict=True)
            if (observations := source.load_observations())
        ]
        merged = merge_observations(parts, parts[0].source) if parts else None
        staging_directory = stack.enter_context(store.create_staging_directory())
        _stage_case(staging_directory / case.id, case, annotations, merged, sources)
        store.exchange_cases(staging_directory, add=[case.id], remove=ids)
    return case.id


def convert_footage_to_case(store: Store, footage_id: str) -> None:
    """The id stays the same. To convert only a part, split the footage first."""
    with store.edit_case(footage_id) as case:
        if case.kind != "footage":
            raise InputError("only unassigned video can be made into a case")
        case.kind = "case"
        case.queue_jobs("analyse")


def queue_reanalysis(store: Store, case_id: str) -> None:
    """Reanalyse with the currently configured model. Annotations are kept."""
    if error := load_config(store.data_directory).error:  # The model setting may have been lost.
        raise InputError(f"{error}. Correct it before reanalysing")
    with store.edit_case(case_id) as case:
        if case.is_running or case.video_removed or case.kind != "case":
            raise InputError("only a finished case that still has its video can be analysed again")
        case.complete_jobs(*ANALYSIS_JOBS)  # Clears their failure counts.
        case.queue_jobs("reanalyse")


def set_case_date(store: Store, case_id: str, started_at: datetime) -> None:
    with store.edit_case(case_id) as case:
        case.started_at = started_at
        case.queue_jobs("report")


def _load_editable_case(store: Store, directory: CaseDirectory) -> Case:
    case = directory.load_case()
    if case.is_running or {"gather", "video"} & set(case.todo):
        raise InputError("this case's video is not ready yet; try again in a minute")
    if not (video := directory.find_video()):
        raise InputError("a case without video cannot be split or merged")
    require_disk_space(store.data_directory, 2 * video.stat().st_size, "a new copy of the video")
    return case


def _find_cut_time(directory: CaseDirectory, case: Case, at_s: float) -> float | None:
    is_inside = MIN_SPLIT_DURATION_S <= at_s <= case.duration_s - MIN_SPLIT_DURATION_S
    return find_split_time(directory.path / VIDEO_FILE, at_s) if is_inside else None


def _replace_with_slices(
    store: Store, source: CaseDirectory, cuts_s: Sequence[float], first_id: str, warning: str = ""
) -> list[str]:
    case, annotations = source.load_case(), source.load_annotations()
    observations, ids = source.load_observations(), []
    with store.create_staging_directory() as staging_directory:
        for start_s, end_s in pairwise([0.0, *cuts_s, math.inf]):
            side = _slice_case_record(case, start_s, end_s, warning)
            side.id = side.id if start_s else first_id
            side_annotations = annotations.slice_interval(start_s, end_s)
            side.split_from = origin = side.split_from or SplitOrigin(case_id=case.id)
            origin.was_example |= annotations.example and not side_annotations.example
            origin.had_empty_steps |= annotations.steps is not None and not side_annotations.steps
            store.postpone_retention(side, annotations, side_annotations)
            sliced = observations and slice_observations(
                observations, start_s - TIME_TOLERANCE_S, end_s - TIME_TOLERANCE_S, -start_s
            )
            _stage_case(staging_directory / side.id, side, side_annotations, sliced, [source])
            ids.append(side.id)
        store.exchange_cases(staging_directory, add=ids, remove=[case.id])
    return ids


def _copy_case_record(case: Case, duration_s: float) -> Case:
    changes = {"id": generate_id(), "duration_s": duration_s, "span": None}
    return case.model_copy(update={**changes, "todo": [], "failures": {}}, deep=True)


def _slice_case_record(case: Case, start_s: float, end_s: float, warning: str) -> Case:
    side = _copy_case_record(case, min(end_s, case.duration_s) - start_s)
    side.parts = [SourcePart(file="part-0", start_s=start_s, at_s=0)]
    side.alerts = _shift_alerts([a for a in case.alerts if start_s <= a.time_s < end_s], -start_s)
    if end_s < math.inf:
        side.parts[0].end_s, side.doubtful_end = end_s, warning
    if start_s:
        side.started_at = case.started_at and case.started_at + timedelta(seconds=start_s)
        side.stored_at_s += max(start_s * STORAGE_TIME_PER_VIDEO_S, math.ulp(case.stored_at_s))
        side.doubtful_start = warning
    return side


def _merge_case_records(first: Case, second: Case) -> Case:
    at_s = first.duration_s
    if at_s + second.duration_s > MAX_CASE_DURATION_S:
        raise InputError(f"one case can last at most {MAX_CASE_DURATION_S // 3600} hours")
    case = _copy_case_record(first, at_s + second.duration_s)
    case.kind = "case" if "case" in (first.kind, second.kind) else "footage"
    case.split_from = case.split_from if first.has_same_origin(second) else None
    case.stored_at_s = max(first.stored_at_s, second.stored_at_s)
    deadlines_s = filter(None, (first.retained_until_s, second.retained_until_s))
    case.retained_until_s = max(deadlines_s, default=None)
    case.simulated, case.doubtful_end = first.simulated or second.simulated, second.doubtful_end
    case.add_notices(*second.notices)
    case.alerts = first.alerts + _shift_alerts(second.alerts, at_s)
    case.parts = [SourcePart(file="part-0", at_s=0), SourcePart(file="part-1", at_s=at_s)]
    return case


def _merge_annotations(*sources: CaseDirectory) -> CaseAnnotations:
    """Merging the two sides of a split also undoes what the split cleared."""
    first, second = cases = [source.load_case() for source in sources]
    earlier, later = sides = [source.load_annotations() for source in sources]
    has_steps = earlier.steps is not None or later.steps is not None
    for source, case, side in zip(sources, cases, sides, strict=True):
        origin = case.split_from if first.has_same_origin(second) else None
        if origin and origin.was_example and side is later:
            side.example = True
        # Given steps replace detection for the whole case, so the other side's must join them.
        if has_steps and side.steps is None:
            is_given = bool(origin and origin.had_empty_steps)
            side.steps_by_teacher &= is_given  # The unit must not learn from detected steps.
            result = None if is_given else source.load_result()
            side.steps = list(map(StepAnnotation.from_result, result["steps"] if result else []))
    return earlier.merge_with(later, first.duration_s)


def _shift_alerts(alerts: list[CaseAlert], offset_s: float) -> list[CaseAlert]:
    return [CaseAlert(kind=alert.kind, time_s=alert.time_s + offset_s) for alert in alerts]


def _stage_case(
    path: Path,
    case: Case,
    annotations: CaseAnnotations,
    observations: Observations | None,
    sources: list[CaseDirectory],
) -> None:
    path.mkdir()
    for part, source in zip(case.parts, sources, strict=True):
        os.link(source.path / VIDEO_FILE, path / part.file)
        interval = part.start_s, part.end_s or math.inf, (part.at_s or 0) - part.start_s
        copy_labels(source.path, path, *interval)
        _copy_reviewed_images(source.path, path, *interval)
    case.queue_jobs("video")
    if case.kind == "case":
        case.queue_jobs("report", "analyse")
    if observations:
        whole = replace(observations.source, duration_s=case.duration_s, part_starts_s=[0.0])
        replace(observations, source=whole).save(path / OBSERVATIONS_FILE)
    annotations.save(path / ANNOTATIONS_FILE)
    case.save(path / CASE_FILE)


def _copy_reviewed_images(
    source: Path, target: Path, start_s: float, end_s: float, shift_s: float
) -> None:
    """Each image is named for its time in the case."""
    for file in source.glob(f"{REVIEWED_IMAGES_DIRECTORY}/*/*/[0-9]*.jpg"):
        if start_s <= (time_s := float(file.stem)) < end_s:
            directory = target / file.parent.relative_to(source)
            directory.mkdir(parents=True, exist_ok=True)
            write_file(directory / f"{time_s + shift_s:.2f}.jpg", file.read_bytes())
