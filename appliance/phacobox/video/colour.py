"""Converts SDR and HDR Y'CbCr to sRGB."""

from functools import cache

import cv2
import numpy as np

LumaWeights = tuple[float, float]  # of red and blue in luma
BT709, BT601, BT2020 = (0.2126, 0.0722), (0.299, 0.114), (0.2627, 0.0593)
LUMA_WEIGHTS = {1: BT709, 5: BT601, 6: BT601, 9: BT2020}  # by FFmpeg's AVColorSpace
PQ, HLG = 16, 18  # FFmpeg's AVColorTransferCharacteristic

# Linear light is a 16-bit integer, whose range covers HLG's peak of 1,000 nits.
WHITE_LEVEL, WHITE_NITS = 13000, 203  # ITU-R BT.2408
KNEE = 0.5  # relative to white; highlights above it are compressed, to keep scleral vessels
BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def yuv_to_rgb(yuv: np.ndarray, weights: LumaWeights, full_range: bool) -> np.ndarray:
    return cv2.transform(yuv, _build_rgb_matrix(weights, full_range))


def tone_map(rgb: np.ndarray, transfer: int) -> np.ndarray:
    """FFmpeg's scaler can also do this, but takes seconds to initialise."""
    light = cv2.transform(cv2.LUT(rgb, _build_linearisation_table(transfer)), BT2020_TO_BT709)
    return _build_display_table().take(light)  # type: ignore[arg-type]


@cache
def _build_rgb_matrix(weights: LumaWeights, full_range: bool) -> np.ndarray:
    red, blue = weights
    luma = np.array([red, 1 - red - blue, blue])
    to_yuv = np.array(
        [luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)]
    )
    spans, zero = ([255] * 3, [0, 128, 128]) if full_range else ([219, 224, 224], [16, 128, 128])
    matrix = np.linalg.inv(to_yuv) * 255 / np.array(spans)
    return np.column_stack([matrix, -matrix @ zero]).astype(np.float32)


@cache
def _build_linearisation_table(transfer: int) -> np.ndarray:
    """The transfer functions of ITU-R BT.2100."""
    signal = np.linspace(0, 1, 256)
    if transfer == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    else:
        root = signal ** (1 / 78.84375)
        nits = 10000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** 6.27739
    return (nits * WHITE_LEVEL / WHITE_NITS).clip(0, 2**16 - 1).round().astype(np.uint16)


@cache
def _build_display_table() -> np.ndarray:
    light = np.arange(2**16) / WHITE_LEVEL
    excess = (light - KNEE).clip(0)
    compressed = light - excess + excess / (1 + excess / (1 - KNEE))
    return np.asarray(np.round(255 * compressed ** (1 / 2.4)), np.uint8)
