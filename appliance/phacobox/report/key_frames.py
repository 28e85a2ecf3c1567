"""An image for each step, cropped to the eye, with its detections."""

from typing import Any

import cv2
import numpy as np

from phacobox.constants import CLASS_INDEX, INSTRUMENTS, OVERLAY_COLOURS
from phacobox.report import svg
from phacobox.report.figure_archive import FigureArchive
from phacobox.surgery.eye_geometry import EyeGeometry
from phacobox.surgery.metrics.intervals import MetricPeriod
from phacobox.surgery.observations import Observations
from phacobox.surgery.time_series import to_complex
from phacobox.surgery.tracking import LandmarkTrack

FIELD_MM = 16.0
VIEWBOX_SIZE = 1000  # of the drawing over the image
OUTLINE_TOLERANCE_S = 0.11


class KeyFrameRenderer:
    def __init__(
        self, observations: Observations, eye: EyeGeometry, tracks: dict[str, LandmarkTrack]
    ) -> None:
        self._observations, self._eye, self._tracks = observations, eye, tracks
        self._outline_times_s = observations.outlines["time_s"].copy()
        times_s = np.array(sorted(observations.stills))
        rows = np.searchsorted(observations.frames["time_s"], times_s).clip(max=len(eye.seen) - 1)
        self._times_s, self._rows = times_s[eye.seen[rows]], rows[eye.seen[rows]]

    def draw(
        self, period: MetricPeriod, instruments: list[str], figures: FigureArchive
    ) -> dict[str, Any] | None:
        """Use the still nearest the middle of `period` that shows most of `instruments`."""
        stills = period.select_indices(self._times_s)
        if not len(stills):
            return None
        visible_count = sum(
            np.isin(self._rows[stills], self._tracks[name].frame) for name in instruments
        )
        from_middle = np.abs(np.arange(len(stills)) - len(stills) / 2) / len(stills)
        best = stills[np.argmax(visible_count - from_middle)]
        time_s, row = float(self._times_s[best]), int(self._rows[best])

        still = cv2.imdecode(
            np.frombuffer(self._observations.stills[time_s], np.uint8), cv2.IMREAD_COLOR
        )
        if still is None:
            return None
        content = self._observations.frames["picture"][row].astype(float)
        content_corner, content_size = content[:2], content[2:]
        side = min(FIELD_MM * self._eye.px_per_mm[row], *content_size)
        centre = np.array([self._eye.centre[row].real, self._eye.centre[row].imag])
        corner = np.clip(centre - content_corner - side / 2, 0, content_size - side)
        scale = still.shape[1::-1] / content_size
        x, y = (corner * scale).round().astype(int)
        width, height = np.ceil(side * scale).astype(int)
        crop = still[y : y + height, x : x + width]
        jpeg = cv2.imencode(".jpg", crop, [cv2.IMWRITE_JPEG_QUALITY, 85])[1]
        origin = complex(*(content_corner + corner))
        return {
            "time_s": time_s,
            "picture": figures.add_image(jpeg.tobytes()),
            "marks": self._build_marks(row, time_s, origin, VIEWBOX_SIZE / side),
        }

    def _build_marks(
        self, row: int, time_s: float, origin: complex, zoom: float
    ) -> list[dict[str, Any]]:
        frame = self._observations.frames[row]
        offsets_s = np.abs(self._outline_times_s - time_s)
        is_nearest = offsets_s == offsets_s.min(initial=OUTLINE_TOLERANCE_S)
        outlines, marks = self._observations.outlines[is_nearest], []
        for name, track in self._tracks.items():
            if row not in track.frame:
                continue
            point = to_complex(track.point[np.searchsorted(track.frame, row)])
            # The outline is stored under the class of this frame, not that of the track.
            frame_label = np.argmax(frame["score"] * (to_complex(frame["point"]) == point))
            label = frame_label if name in INSTRUMENTS else CLASS_INDEX[name]
            contours = to_complex(outlines["points"][outlines["label"] == label])
            position = (complex(point) - origin) * zoom
            marks.append(
                {
                    "colour": "#" + bytes(OVERLAY_COLOURS[name]).hex(),
                    "outline": "".join(
                        svg.format_path((p - origin) * zoom, closed=True) for p in contours
                    ),
                    "point": None
                    if name == "limbus"
                    else [round(position.real), round(position.imag)],
                }
            )
        return marks
