"""Caches SAM 2 and recent image embeddings while a user is labelling."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from phacobox.analysis.verification.model_loader import get_sam_directory, open_sam
from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.labelling.click_refinement import MaskClick, apply_click
from phacobox.labelling.frame_store import StoredFrame
from phacobox.vision.sam import ImageEmbedding, SamModel

MAX_CACHED_EMBEDDINGS = 4
IDLE_TIMEOUT_S = 120


def is_sam_available(settings: VerificationSettings) -> bool:
    return settings.sam != "off" and get_sam_directory(settings.models, settings.sam).is_dir()


class SamCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sam: SamModel | None = None
        self._settings: VerificationSettings | None = None
        self._embeddings: dict[str, ImageEmbedding] = {}  # Least recently used first.
        self._idle_timer: threading.Timer | None = None

    def prepare_frame(
        self, frame: StoredFrame, settings: VerificationSettings
    ) -> tuple[SamModel, ImageEmbedding]:
        """Load the model and compute the frame's embedding, unless they are cached."""
        with self._acquire_embedding(frame, settings) as prepared:
            return prepared

    def refine_mask(
        self,
        frame: StoredFrame,
        settings: VerificationSettings,
        mask: np.ndarray,
        clicks: Sequence[MaskClick],
        is_round: bool,
    ) -> np.ndarray:
        with self._acquire_embedding(frame, settings) as (sam, embedding):
            return apply_click(sam, embedding, mask, clicks, is_round)

    def unload_model(self) -> None:
        with self._lock:
            self._sam, self._embeddings = None, {}

    @contextmanager
    def _acquire_embedding(
        self, frame: StoredFrame, settings: VerificationSettings
    ) -> Iterator[tuple[SamModel, ImageEmbedding]]:
        with self._lock:
            if self._idle_timer:
                self._idle_timer.cancel()
            self._idle_timer = threading.Timer(IDLE_TIMEOUT_S, self.unload_model)
            self._idle_timer.daemon = True
            self._idle_timer.start()
            if not self._sam or settings != self._settings:
                self._sam, self._settings, self._embeddings = open_sam(settings), settings, {}
            if not self._sam:
                raise InputError("SAM 2 is not installed on this unit, or is switched off")
            cached = self._embeddings.pop(frame.name, None)
            self._embeddings[frame.name] = cached or self._sam.encode_image(frame.read_rgb())
            if len(self._embeddings) > MAX_CACHED_EMBEDDINGS:
                del self._embeddings[next(iter(self._embeddings))]
            yield self._sam, self._embeddings[frame.name]
