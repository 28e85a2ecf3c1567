"""Decides where cases begin and end, from per-frame features. It does no I/O."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from phacobox.analysis.eye_identity import EyeIdentityTracker
from phacobox.constants import LiveCommand
from phacobox.util.ids import generate_id
from phacobox.vision.vessel_features import VesselFeatures

MIN_EYE_VISIBLE_S, MIN_GAP_S = 1.0, 1.0
PRE_ROLL_S, POST_ROLL_S = 3.0, 5.0  # Video kept before and after the eye is in view.
PROVISIONAL_REPORT_DELAY_S = 15.0  # After the eye was last seen.
# For how long a different eye must be stable: after lens insertion, before it, and during a skip.
EYE_CHANGE_AFTER_LENS_S, EYE_CHANGE_S, EYE_CHANGE_WHILE_SKIPPING_S = 3.0, 10.0, 30.0
MAX_BACKDATE_S = 60.0  # Must be below the maintenance worker's FOOTAGE_DELAY_S.
MAX_CASE_DURATION_S = 4 * 3600
MIN_SKIP_ABSENCE_S = 600.0  # After lens insertion, before a skipped patient counts as gone.

NO_LENS_INSERTION_WARNING = "Another eye appeared before a lens was seen to go in."
STEPS_RESTARTED_WARNING = "The steps started over, but the eye was not seen to change."
UNVERIFIED_EYE_WARNING = "The eye was not recognised after leaving the view: this may be two cases."
MAX_DURATION_WARNING = f"No end was found within {MAX_CASE_DURATION_S // 3600} hours."
AFTER_SKIP_WARNING = "The previous patient was skipped, so this case's first seconds are missing."


@dataclass
class RecordingInterval:
    """A contiguous part of the run. Exactly one is open at any time; the default is footage."""

    kind: Literal["case", "withheld", "footage"]
    start_s: float
    id: str = field(default_factory=generate_id)
    manual: bool = False
    has_eye: bool = False
    lens_inserted: bool = False
    start_warning: str = ""
    end_warning: str = ""


class BoundaryInput(NamedTuple):
    """The features of one frame."""

    time_s: float
    live_since_s: float = 0.0
    has_eye: bool = False
    is_scene_cut: bool = False
    vessels_sampled: bool = False  # Extraction was attempted; `vessels` is None if it failed.
    vessels: VesselFeatures | None = None
    step: str | None = None
    steps_restarted_s: float | None = None


class Gap(NamedTuple):
    last_seen_s: float
    next_frame: BoundaryInput  # The first with an eye again.


class BoundaryListener(Protocol):
    def begin_interval(self, interval: RecordingInterval) -> None: ...
    def pause_interval(self, interval: RecordingInterval) -> None: ...
    def end_interval(self, interval: RecordingInterval, end_s: float, warning: str) -> None: ...


class CaseBoundaryDetector:
    def __init__(
        self,
        listener: BoundaryListener,
        pause_s: float,
        interval: RecordingInterval,
        skip_armed: bool,
    ) -> None:
        self.interval, self.skip_armed = interval, skip_armed
        self.eye_identity = EyeIdentityTracker()
        self.time_s = self.eye_last_seen_s = self._last_frame_s = interval.start_s
        self._listener, self._pause_s = listener, pause_s
        self._first_eye_frame: BoundaryInput | None = None  # Since the eye last came into view.
        self._gaps: deque[Gap] = deque(maxlen=20)
        self._paused = False

    @property
    def confirmed_until_s(self) -> float:
        """The last time at which the eye is known to be this interval's patient's."""
        eye = self.eye_identity.unmatched_eye
        return eye.previous_eye_last_seen_s if eye else self.eye_last_seen_s

    @property
    def eye_in_view(self) -> bool:
        return self._first_eye_frame is not None and self.time_s - self.eye_last_seen_s < MIN_GAP_S

    def process_frame(self, frame: BoundaryInput) -> None:
        time_s = self._last_frame_s = frame.time_s
        self.advance_time(time_s)
        absent_s = time_s - self.eye_last_seen_s
        if not frame.has_eye:
            if absent_s >= (MIN_GAP_S if self.interval.has_eye else MIN_GAP_S / 2):
                self._first_eye_frame = None
            return
        self._first_eye_frame = self._first_eye_frame or frame
        last_seen_s, self.eye_last_seen_s = self.eye_last_seen_s, time_s
        if self.interval.has_eye:
            if frame.is_scene_cut or absent_s >= MIN_GAP_S:
                self.eye_identity.record_gap(last_seen_s, time_s)
                self._gaps.append(Gap(last_seen_s, frame))
            self._paused = False
            self._detect_patient_change(frame)
        elif time_s - self._first_eye_frame.time_s >= MIN_EYE_VISIBLE_S:
            self._handle_first_eye(self._first_eye_frame)

    def advance_time(self, time_s: float) -> None:
        self.time_s = time_s = max(time_s, self.time_s)
        interval, absent_s = self.interval, time_s - self.eye_last_seen_s
        # A manual case stays open without an eye, which the model may never detect.
        idle_s = time_s - max(self._last_frame_s, interval.start_s) if interval.manual else absent_s
        # A skipped patient has left only if their operation was seen to finish.
        may_end = interval.kind != "withheld" or interval.lens_inserted
        pause_s = self._pause_s if interval.kind != "withheld" else MIN_SKIP_ABSENCE_S
        if (interval.has_eye or interval.manual) and may_end and idle_s > pause_s:
            self.finish_interval()
        elif interval.kind == "case" and time_s - interval.start_s > MAX_CASE_DURATION_S:
            following = self._create_idle_interval(time_s)
            if interval.has_eye:
                following = RecordingInterval("case", math.floor(time_s), has_eye=True)
                following.start_warning = MAX_DURATION_WARNING
            self._switch_interval(following, time_s, MAX_DURATION_WARNING)
        elif interval.has_eye and not self._paused and absent_s > PROVISIONAL_REPORT_DELAY_S:
            self._paused = True
            self._listener.pause_interval(interval)

    def finish_interval(self, warning: str = "") -> None:
        """End the interval because the patient has left or the video has ended."""
        if self.interval.kind != "withheld":
            self._split_on_eye_change(EYE_CHANGE_AFTER_LENS_S)
        interval = self.interval
        end_s = self._last_frame_s + 1 if interval.manual else self.eye_last_seen_s + POST_ROLL_S
        if interval.kind == "withheld":
            end_s = self.time_s + 1
        elif self.skip_armed and interval.has_eye:
            end_s = self.confirmed_until_s + 1
        end_s = max(math.floor(min(end_s, self.time_s + 1)), interval.start_s)
        self._switch_interval(self._create_idle_interval(end_s), end_s, warning)
        self.eye_identity, self._first_eye_frame = EyeIdentityTracker(), None

    def apply_command(self, command: LiveCommand) -> None:
        interval = self.interval
        now_s = max(math.floor(self.time_s), interval.start_s)
        if command == "start" and interval.kind == "case":
            interval.manual = True
        elif command == "start" and interval.kind == "footage":
            case = RecordingInterval("case", now_s, manual=True, has_eye=interval.has_eye)
            self._switch_interval(case, now_s)
        elif command == "stop" and interval.kind == "case":
            self._switch_interval(self._create_idle_interval(now_s, same_eye=True), now_s)
        elif command == "skip":
            self.skip_armed = True
            if interval.kind == "footage":
                self._switch_interval(self._create_idle_interval(now_s, same_eye=True), now_s)
        elif command == "unskip":
            self.skip_armed = False
            if interval.kind == "withheld":
                self._switch_interval(self._create_idle_interval(now_s), now_s)
                self.eye_identity = EyeIdentityTracker()
        elif command == "discard" and interval.kind == "case":
            self.skip_armed |= not interval.has_eye
            withheld = self._create_idle_interval(interval.start_s, same_eye=True)
            withheld.kind = "withheld"
            self._switch_interval(withheld, interval.start_s)

    def _handle_first_eye(self, first_frame: BoundaryInput) -> None:
        if self.interval.kind == "footage":
            start_s = self._compute_start_s(first_frame, self.interval.start_s)
            self._switch_interval(RecordingInterval("case", start_s), start_s)
        elif self.interval.kind == "withheld":
            self.skip_armed = False
        self.interval.has_eye = True

    def _detect_patient_change(self, frame: BoundaryInput) -> None:
        eye = self.eye_identity.unmatched_eye
        if frame.vessels_sampled and not self.eye_identity.add_sample(frame.time_s, frame.vessels):
            self.interval.end_warning = UNVERIFIED_EYE_WARNING
            if self.skip_armed and eye:  # It may be the patient who declined.
                self.eye_identity = EyeIdentityTracker()
                gap = Gap(eye.previous_eye_last_seen_s, BoundaryInput(eye.first_seen_s))
                self._start_next_case(gap, "")
        interval = self.interval
        interval.lens_inserted |= frame.step == "inject_lens"
        min_s = EYE_CHANGE_WHILE_SKIPPING_S if interval.kind == "withheld" else EYE_CHANGE_S
        min_s = EYE_CHANGE_AFTER_LENS_S if interval.lens_inserted else min_s
        if not self._split_on_eye_change(min_s) and frame.steps_restarted_s is not None:
            self._split_on_steps_restart(frame.steps_restarted_s)

    def _split_on_eye_change(self, min_duration_s: float) -> bool:
        """Start a case if an unmatched eye was stable for `min_duration_s`; return whether so."""
        eye = self.eye_identity.unmatched_eye
        if not eye or eye.stable_duration_s < min_duration_s:
            return False
        self.eye_identity.accept_unmatched_eye()
        frames = (frame for _, frame in self._gaps if frame.time_s >= eye.first_seen_s)
        gap = Gap(eye.previous_eye_last_seen_s, next(frames, BoundaryInput(eye.first_seen_s)))
        is_incomplete = self.interval.kind == "case" and not self.interval.lens_inserted
        self._start_next_case(gap, NO_LENS_INSERTION_WARNING if is_incomplete else "")
        return True

    def _split_on_steps_restart(self, incision_s: float) -> None:
        """Split at the longest gap in the 3 minutes before `incision_s`, or else just before it."""
        if incision_s < self.interval.start_s + 2 * PRE_ROLL_S or self.interval.kind == "withheld":
            return  # Steps alone never end a skip, because the eye may be the same.
        earliest_s = max(incision_s - 180, self.interval.start_s + PRE_ROLL_S)
        gaps = [gap for gap in self._gaps if earliest_s < gap.next_frame.time_s <= incision_s + 1]
        no_gap = Gap(incision_s - 1, BoundaryInput(incision_s - 1))
        longest = max(gaps, key=lambda gap: gap.next_frame.time_s - gap.last_seen_s, default=no_gap)
        self._start_next_case(longest, STEPS_RESTARTED_WARNING)

    def _start_next_case(self, gap: Gap, warning: str) -> None:
        gap_start_s = min(math.ceil(gap.last_seen_s), math.floor(gap.next_frame.time_s))
        start_s = self._compute_start_s(gap.next_frame, max(gap_start_s, self.interval.start_s))
        end_s = min(math.floor(gap.last_seen_s + (0 if self.skip_armed else POST_ROLL_S)), start_s)
        following = RecordingInterval("case", start_s, has_eye=True, start_warning=warning)
        if self.interval.kind == "withheld":
            following.start_s = end_s = math.floor(self.time_s) + 1
            following.start_warning = AFTER_SKIP_WARNING
        if self.skip_armed:
            following.kind, following.start_s, self.skip_armed = "withheld", end_s, False
        self._switch_interval(following, end_s, warning)

    def _compute_start_s(self, first_frame: BoundaryInput, earliest_s: float) -> float:
        if self.interval.kind == "footage":
            earliest_s = max(earliest_s, math.floor(self.time_s - MAX_BACKDATE_S))
        start_s = math.floor(first_frame.time_s - PRE_ROLL_S)
        return max(start_s, first_frame.live_since_s, earliest_s)

    def _create_idle_interval(self, start_s: float, same_eye: bool = False) -> RecordingInterval:
        """With `same_eye`, the current eye stays tracked, so that it does not start a case."""
        idle = RecordingInterval("withheld" if self.skip_armed else "footage", start_s)
        if same_eye:
            idle.has_eye, idle.lens_inserted = self.interval.has_eye, self.interval.lens_inserted
        return idle

    def _switch_interval(
        self, following: RecordingInterval, end_s: float, warning: str = ""
    ) -> None:
        """Begin `following` first, so that a crash between the calls leaves no video unassigned."""
        ended, self.interval, self._paused = self.interval, following, False
        self._listener.begin_interval(following)
        self._listener.end_interval(ended, end_s, warning or ended.end_warning)
