"""Rectangles in an image. Pixel (0, 0) is centred on the point (0, 0)."""

from typing import NamedTuple

import numpy as np

Size = tuple[int, int]  # width, height


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    @property
    def size(self) -> Size:
        return self.width, self.height

    def from_raster(self, size: Size) -> np.ndarray:
        """Return the 3x3 transform to frame coordinates from an image of this box of `size`."""
        x, y = self.width / size[0], self.height / size[1]
        return np.array(
            [[x, 0, self.left + (x - 1) / 2], [0, y, self.top + (y - 1) / 2], [0, 0, 1]]
        )
