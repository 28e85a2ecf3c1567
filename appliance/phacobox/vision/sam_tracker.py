"""Tracks one object through a video, with a SAM 2 memory bank of fixed size."""

from collections import deque
from dataclasses import replace

import cv2
import numpy as np

from phacobox.vision.sam import MASK_PX, ImageEmbedding, SamModel, SamPrediction, SamPrompt

# The model was trained to attend to this many frames and pointers, besides the prompted frame.
RECENT_MEMORIES, RECENT_POINTERS = 6, 15


class SamTracker:
    """Starts from a prompt on one image. To correct drift, create a new tracker."""

    def __init__(
        self,
        sam: SamModel,
        embedding: ImageEmbedding,
        prompt: SamPrompt,
        mask: np.ndarray | None = None,
    ) -> None:
        """`mask` replaces the prediction for `prompt` in memory, which keeps only its pointer."""
        self._sam = sam
        self.prediction = sam.predict_mask(embedding, prompt)
        if mask is not None:
            size = MASK_PX, MASK_PX
            logits = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA) - 0.4
            self.prediction = replace(self.prediction, logits=logits, present=True)
        self._prompted = self._encode_memory(embedding, prompted=True), self.prediction.pointer
        self._memories: deque[np.ndarray] = deque(maxlen=RECENT_MEMORIES)  # newest first
        self._pointers: deque[np.ndarray] = deque(maxlen=RECENT_POINTERS)
        self._frames_since_prompt = 0

    def update(self, embedding: ImageEmbedding) -> SamPrediction:
        self._frames_since_prompt += 1
        memory, pointer = self._prompted
        # In training, the prompt was never older than the oldest pointer.
        waits = [
            min(self._frames_since_prompt, RECENT_POINTERS),
            *range(1, len(self._pointers) + 1),
        ]
        (features,) = self._sam.run_graph(
            "attention",
            features=embedding.features,
            memories=np.stack([memory, *self._memories]),
            ages=np.arange(len(self._memories) + 1, dtype=np.int64),
            pointers=np.stack([pointer, *self._pointers]),
            waits=np.array(waits, np.float32),
        )
        self.prediction = self._sam.decode_mask(embedding, features, SamPrompt())
        self._memories.appendleft(self._encode_memory(embedding, prompted=False))
        self._pointers.appendleft(self.prediction.pointer)
        return self.prediction

    def _encode_memory(self, embedding: ImageEmbedding, prompted: bool) -> np.ndarray:
        return self._sam.run_graph(
            "memory",
            features=embedding.features,
            logits=self.prediction.logits,
            prompted=np.array([prompted], np.float32),
            absent=np.array([not self.prediction.present], np.float32),
        )[0]
