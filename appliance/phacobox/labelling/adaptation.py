"""The job that adapts the segmentation model to this unit. It can be killed, and resumes."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np

from phacobox.admin.adaptation_queue import AdaptationQueue, AdaptationRun, has_train_extra
from phacobox.admin.model_registry import MODEL_FILES, ModelRegistry
from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.config.schema import SegmentationSettings
from phacobox.datasets.coco_reader import LabelledFrame
from phacobox.datasets.masks import apply_occlusion
from phacobox.errors import InputError
from phacobox.labelling.frame_store import FrameStore, StoredFrame
from phacobox.labelling.mask_propagation import is_propagated_draft
from phacobox.labelling.pseudo_labels import (
    generate_pseudo_labels,
    get_lens_state,
    load_corrected_steps,
)
from phacobox.storage.case_directory import CaseDirectory
from phacobox.storage.store import Store
from phacobox.surgery.findings import find
from phacobox.surgery.observations import Observations, ObservationSource
from phacobox.surgery.steps.timeline import get_step_indices
from phacobox.video.reader import VideoReader
from phacobox.vision.segmenter import MODEL_FILE, SHIPPED_MODEL, Segmenter
from phacobox_models.comparison import (
    MIN_SURGERIES,
    Measure,
    ModelComparison,
    compare_on_frames,
    select_held_out,
)
from phacobox_models.dataset import TrainingExample, build_example

MAX_CORRECTED_CASES, MAX_UNCORRECTED_CASES = 16, 12
UNREVIEWED_WEIGHT = 0.3  # Of a propagated or pseudo-labelled frame, against a finished one.
STEP_ACCURACY_MARGIN = 0.02
MISSING_EXTRA_MESSAGE = "this unit was installed without PyTorch (the train extra)"
# The progress at which each stage begins.
TRAINING_PROGRESS, COMPARISON_PROGRESS = 0.1, 0.9


def plan_adaptation(store: Store, case_ids: Sequence[str]) -> AdaptationRun:
    """`case_ids` are analysed cases with video, newest first."""
    if not has_train_extra():
        raise InputError(MISSING_EXTRA_MESSAGE)
    corrected: list[str] = []
    uncorrected: list[str] = []
    for case_id in case_ids:
        with suppress(InputError, FileNotFoundError):
            steps = load_corrected_steps(store.get_case_directory(case_id))
            (corrected if steps else uncorrected).append(case_id)
    del corrected[MAX_CORRECTED_CASES:]
    frames = FrameStore(store).list_frames()
    frame_counts = Counter(_get_surgery(x) for x in frames if x.label.state == "done")
    surgeries = {*corrected, *frame_counts}
    held_out = select_held_out(
        sorted(surgeries, key=lambda x: (x in corrected, frame_counts[x], x))
    )
    if not held_out:
        raise InputError(
            f"adaptation needs {MIN_SURGERIES} cases with finished frames or steps saved by a "
            f"teacher, so that one can be held out; this unit has {len(surgeries)}"
        )
    return AdaptationRun(
        corrected_case_ids=corrected,
        uncorrected_case_ids=[x for x in uncorrected if x not in held_out][:MAX_UNCORRECTED_CASES],
        held_out_surgeries=held_out,
    )


class AdaptationJob:
    """Frames are collected again at each start and never written, so none outlives its case."""

    def __init__(
        self,
        store: Store,
        settings: SegmentationSettings,
        on_progress: Callable[[float], None] = lambda fraction: None,
        steps: int | None = None,
    ) -> None:
        self._store, self._settings, self._on_progress = store, settings, on_progress
        self._queue, self._steps = AdaptationQueue(store), steps
        self._run = self._queue.load_run()

    def run(self) -> None:
        """Register the new model only if it is better. A teacher still has to activate it."""
        try:
            comparison = self._train_model()
            with self._queue.edit_run() as run:
                if self._is_current(run):
                    run.measures = [(x.name, x.old, x.new) for x in comparison.measures]
                    run.model_title = self._register_model() if comparison.is_better else ""
                    run.status = "offered" if comparison.is_better else "rejected"
        except InputError as error:
            with self._queue.edit_run() as run:
                if self._is_current(run):
                    run.status = "failed"
                    run.error = str(error).replace(f"{self._store.data_directory}/", "")

    def _is_current(self, run: AdaptationRun) -> bool:
        return run.id == self._run.id and run.status == "queued"

    def _train_model(self) -> ModelComparison:
        if not has_train_extra():
            raise InputError(MISSING_EXTRA_MESSAGE)
        from phacobox_models.fine_tune import fine_tune_model

        if (self._queue.work_directory / MODEL_FILE).exists():  # Killed before registering it.
            shutil.rmtree(self._queue.work_directory)
        examples, held_out = self._load_stored_frames()
        examples += self._collect_pseudo_labels()
        span = COMPARISON_PROGRESS - TRAINING_PROGRESS
        return fine_tune_model(
            examples,
            self._settings.model or SHIPPED_MODEL,
            self._queue.work_directory,
            lambda old, new: self._compare_models(old, new, held_out),
            self._steps,
            lambda fraction: self._on_progress(TRAINING_PROGRESS + span * fraction),
        )

    def _load_stored_frames(self) -> tuple[list[TrainingExample], list[TrainingExample]]:
        """Return the training and held-out examples. Only finished frames are held out."""
        examples: list[TrainingExample] = []
        held_out: list[TrainingExample] = []
        for frame in FrameStore(self._store).list_frames():
            is_held_out = _get_surgery(frame) in self._run.held_out_surgeries
            with suppress(InputError, FileNotFoundError):  # Its case was just deleted.
                if frame.label.state == "done":
                    (held_out if is_held_out else examples).append(_load_example(frame))
                elif is_propagated_draft(frame.label) and not is_held_out:
                    examples.append(replace(_load_example(frame), weight=UNREVIEWED_WEIGHT))
        return examples, held_out

    def _collect_pseudo_labels(self) -> Iterator[TrainingExample]:
        segmenter = Segmenter(self._settings.model, self._settings.backend)
        case_ids = self._run.corrected_case_ids + self._run.uncorrected_case_ids
        for index, case_id in enumerate(case_ids):
            self._on_progress(TRAINING_PROGRESS * index / len(case_ids))
            if case_id not in self._run.held_out_surgeries:
                with suppress(InputError, FileNotFoundError):
                    directory = self._store.get_case_directory(case_id)
                    for frame in generate_pseudo_labels(directory, segmenter):
                        yield replace(build_example(frame), weight=UNREVIEWED_WEIGHT)

    def _compare_models(
        self, old: Segmenter, new: Segmenter, held_out: list[TrainingExample]
    ) -> ModelComparison:
        surgeries = {example.surgery for example in held_out}
        measures, matches = compare_on_frames(old, new, held_out), []
        for case_id in set(self._run.held_out_surgeries) & set(self._run.corrected_case_ids):
            self._on_progress(COMPARISON_PROGRESS)
            with suppress(InputError, FileNotFoundError):
                matches += match_corrected_steps(self._store.get_case_directory(case_id), old, new)
                surgeries.add(case_id)
        if matches:
            accuracies = np.mean(matches, axis=0).tolist()
            measures.append(
                Measure("Step accuracy", accuracies[0], accuracies[1], STEP_ACCURACY_MARGIN)
            )
        return ModelComparison(len(surgeries), measures)

    def _register_model(self) -> str:
        registry = ModelRegistry(self._store)
        titles = (f"Adapted {number}" for number in count(1))
        title = next(title for title in titles if not (registry.directory / title).exists())
        files = {name: self._queue.work_directory / name for name in MODEL_FILES}
        return registry.add_model(title, files, self._settings.backend).title


def match_corrected_steps(directory: CaseDirectory, *segmenters: Segmenter) -> list[np.ndarray]:
    """For each second within a corrected step, return whether each segmenter gives that step."""
    if not (file := directory.find_video()):
        raise InputError("this case has no video")
    video, analysers = VideoReader([file]), [FrameAnalyser(segmenter) for segmenter in segmenters]
    records = {}
    for frame in video.read_frames(fast_decode=True):
        if int(frame.time_s) not in records:
            records[int(frame.time_s)] = [x.analyse_frame(frame).record for x in analysers]
    source, detected = ObservationSource(video.duration_s), []
    for rows in map(np.concatenate, zip(*records.values(), strict=True)):
        detected.append(get_step_indices(find(Observations(source, rows)).steps, rows["time_s"]))
    expected = get_step_indices(load_corrected_steps(directory), rows["time_s"])
    return list(np.equal(detected, expected).T[expected >= 0])


def _load_example(frame: StoredFrame) -> TrainingExample:
    steps = load_corrected_steps(CaseDirectory(frame.owner_directory)) if frame.case_id else []
    masks = list(apply_occlusion(frame.decode_masks()).items())
    lens_state = get_lens_state(steps, frame.label.time_s)
    return build_example(
        LabelledFrame(frame.read_rgb(), masks, _get_surgery(frame), {}, lens_state)
    )


def _get_surgery(frame: StoredFrame) -> str:
    return frame.label.surgery or frame.owner
