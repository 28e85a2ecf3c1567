"""A shared-memory ring buffer from the recorder to live analysis. Writing never blocks."""

import mmap
import os
import select
import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from phacobox.constants import MAX_CAPTURE_PIXELS
from phacobox.video.i420 import I420Image

SLOT_COUNT = 12
SLOT_BYTES = 64 + MAX_CAPTURE_PIXELS * 3 // 2 + 8192  # Rounding a size can add a row.
HEADER_STRUCT = struct.Struct("qdddiiii??6x")
SEQUENCE_STRUCT = struct.Struct("q")


class FrameHeader(NamedTuple):
    """Describes a frame. With a width of 0 there is no frame, and it only advances the time."""

    sequence: int = 0
    time_s: float = 0.0  # Run time.
    captured_s: float = 0.0  # Monotonic time.
    live_since_s: float = 0.0  # Run time at which the signal last became live.
    slot: int = 0
    width: int = 0
    height: int = 0
    colour_space: int = 0
    simulated: bool = False
    ended: bool = False  # The replay has ended and all of its segments are written.


class FrameRingBuffer(NamedTuple):
    """The supervisor holds these descriptors, so that either worker can restart alone."""

    memory_fd: int
    read_fd: int
    write_fd: int

    @classmethod
    def create(cls) -> "FrameRingBuffer":
        buffer = cls(os.memfd_create("phacobox-frames"), *os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
        os.ftruncate(buffer.memory_fd, SLOT_COUNT * SLOT_BYTES)
        return buffer


class FrameBufferWriter:
    def __init__(self, buffer: FrameRingBuffer) -> None:
        self._pipe, self._memory = buffer.write_fd, mmap.mmap(buffer.memory_fd, 0)
        self._sequence = int.from_bytes(os.urandom(6), "little")

    def write_frame(self, image: I420Image, header: FrameHeader) -> None:
        self._sequence += 1
        slot, (width, height) = self._sequence % SLOT_COUNT, image.size
        header = header._replace(sequence=self._sequence, slot=slot, width=width, height=height)
        SEQUENCE_STRUCT.pack_into(self._memory, slot * SLOT_BYTES, 0)
        _map_pixels(self._memory, header)[:] = image.pixels
        SEQUENCE_STRUCT.pack_into(self._memory, slot * SLOT_BYTES, self._sequence)
        self.write_header(header._replace(colour_space=image.colour_space))

    def write_header(self, header: FrameHeader) -> None:
        with suppress(BlockingIOError):  # The pipe is full.
            os.write(self._pipe, HEADER_STRUCT.pack(*header))


class FrameBufferReader:
    def __init__(self, buffer: FrameRingBuffer) -> None:
        self._pipe = buffer.read_fd
        self._memory = mmap.mmap(buffer.memory_fd, 0, prot=mmap.PROT_READ)

    def read_headers(self, timeout_s: float) -> list[FrameHeader]:
        if not select.select([self._pipe], [], [], timeout_s)[0]:
            return []
        content = os.read(self._pipe, 1024 * HEADER_STRUCT.size)
        return [FrameHeader(*fields) for fields in HEADER_STRUCT.iter_unpack(content)]

    def read_image(self, header: FrameHeader) -> I420Image | None:
        """Return None if the slot has been overwritten."""
        pixels = _map_pixels(self._memory, header).copy()
        (sequence,) = SEQUENCE_STRUCT.unpack_from(self._memory, header.slot * SLOT_BYTES)
        return I420Image(pixels, header.colour_space) if sequence == header.sequence else None


def _map_pixels(memory: mmap.mmap, header: FrameHeader) -> np.ndarray:
    shape = header.height * 3 // 2, header.width
    return np.ndarray(shape, np.uint8, memory, header.slot * SLOT_BYTES + 64)
