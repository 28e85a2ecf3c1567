"""Persists a skip, so that a restart does not record a patient who declined."""

import logging

import numpy as np

from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument, StoredRecord
from phacobox.storage.store import Store
from phacobox.vision.vessel_features import VesselFeatures

SKIP_FILE = "skip.json"

log = logging.getLogger(__name__)


class StoredVessels(StoredRecord):
    points: list[list[float]]
    descriptors: str  # Hexadecimal.

    @classmethod
    def from_features(cls, vessels: VesselFeatures) -> "StoredVessels":
        points = vessels.points.astype(float).round(4).tolist()
        return cls(points=points, descriptors=vessels.descriptors.tobytes().hex())

    def to_features(self) -> VesselFeatures:
        points = np.array(self.points, np.float32)
        descriptors = np.frombuffer(bytes.fromhex(self.descriptors), np.uint8)
        return VesselFeatures(points, descriptors.reshape(len(points), -1))


class SkipState(JsonDocument):
    """The file exists only while a skip is in force."""

    armed: bool = False
    withholding: bool = False
    confirmed_s: float | None = None  # While armed: the detector's confirmed_until_s.
    eye: list[StoredVessels] | None = None  # The skipped eye's keypoints; no image.

    @classmethod
    def read(cls, store: Store) -> "SkipState":
        try:
            return cls.load(store.private_directory / SKIP_FILE)
        except FileNotFoundError:
            return cls()
        except InputError:
            log.error("skip.json is unreadable, so the next patient is skipped")
            return cls(armed=True, withholding=True)

    def write(self, store: Store) -> None:
        if self.armed or self.withholding:
            self.save(store.private_directory / SKIP_FILE)
        else:
            (store.private_directory / SKIP_FILE).unlink(missing_ok=True)
