"""Tracks which eye is under the microscope by matching its vessels across gaps in the video."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from phacobox.vision.vessel_features import VesselFeatures

MAX_RECENT_SAMPLES, RECENT_INTERVAL_S = 5, 2.0
MAX_OLDER_SAMPLES, OLDER_INTERVAL_S = 4, 30.0
MIN_UNMATCHED_SAMPLES = 4
UNMATCHED_TIMEOUT_S = 60.0  # After this, an eye that does not even match itself counts as known.
MIN_UNVERIFIED_GAP_S = 5.0

Samples = deque[tuple[float, VesselFeatures]]  # With their times.


@dataclass
class UnmatchedEye:
    """The eye seen since a gap, while none of its samples matches the known eye."""

    previous_eye_last_seen_s: float
    first_seen_s: float
    samples: Samples
    first_sample_s: float = 0.0
    stable_duration_s: float = 0.0  # For how long it has matched itself, which blur does not.


class EyeIdentityTracker:
    """The patient can change only at a gap, so every sample before a gap is of the known eye."""

    def __init__(self, known_samples: Iterable[VesselFeatures] = ()) -> None:
        self.unmatched_eye: UnmatchedEye | None = None
        self._recent = deque(((-1e9, vessels) for vessels in known_samples), MAX_RECENT_SAMPLES)
        self._older: Samples = deque(maxlen=MAX_OLDER_SAMPLES)

    @property
    def known_samples(self) -> list[VesselFeatures]:
        """Oldest first."""
        return [vessels for _, vessels in (*self._older, *self._recent)]

    def record_gap(self, last_seen_s: float, time_s: float) -> None:
        """Record that the eye was out of view between these times, or a scene cut."""
        eye = self.unmatched_eye
        if eye is None or (not eye.samples and time_s - last_seen_s > 1):
            last_seen_s = eye.previous_eye_last_seen_s if eye else last_seen_s
            self.unmatched_eye = UnmatchedEye(last_seen_s, time_s, deque(maxlen=MAX_RECENT_SAMPLES))

    def add_sample(self, time_s: float, vessels: VesselFeatures | None) -> bool:
        """Return False, once, if the eye after a gap was neither matched nor distinguished."""
        eye, known = self.unmatched_eye, self.known_samples
        if vessels and (not eye or any(map(vessels.matches, reversed(known)))):
            self.unmatched_eye = None
            self._store_sample(time_s, vessels)
            return True
        if eye and vessels and known:
            earlier = [sample for _, sample in eye.samples][-3:]
            eye.first_sample_s = eye.first_sample_s if earlier else time_s
            eye.samples.append((time_s, vessels))
            if len(eye.samples) >= MIN_UNMATCHED_SAMPLES and any(map(vessels.matches, earlier)):
                eye.stable_duration_s = time_s - eye.first_sample_s
        if eye and (time_s - eye.first_seen_s > UNMATCHED_TIMEOUT_S or not known):
            self.unmatched_eye = None
            return eye.first_seen_s - eye.previous_eye_last_seen_s < MIN_UNVERIFIED_GAP_S
        return True

    def accept_unmatched_eye(self) -> None:
        """Make the unmatched eye the known eye."""
        assert self.unmatched_eye
        self._recent, self.unmatched_eye = self.unmatched_eye.samples, None
        self._older.clear()

    def _store_sample(self, time_s: float, vessels: VesselFeatures) -> None:
        histories = (self._recent, RECENT_INTERVAL_S), (self._older, OLDER_INTERVAL_S)
        for samples, interval_s in histories:
            if len(samples) >= 2 and time_s - samples[-2][0] < interval_s:
                samples.pop()  # The newest sample is always kept.
            samples.append((time_s, vessels))
