"""Makes the benchmark's videos from real frames."""

import subprocess
from pathlib import Path

import cv2
import numpy as np

from phacobox.util.files import atomic_write

SIZE, FPS, SECONDS = (1920, 1080), 30, 60
BASE_VIDEO = "one-minute.mp4"
H264 = "-c:v libx264 -preset veryfast -crf 20"
TO_HLG = (
    "zscale=3840:2160:tin=bt709:pin=bt709:min=bt709:p=bt2020:m=bt2020nc:t=arib-std-b67:npl=203,"
    "format=yuv420p10le -color_primaries bt2020 -colorspace bt2020nc -color_trc arib-std-b67"
)
HEVC = "-c:v libx265 -preset ultrafast -b:v 40M -x265-params log-level=none"
# The FFmpeg options that derive each from BASE_VIDEO, and its repeat count.
DERIVED = {
    "480i.mpg": (
        "-t 10 -vf scale=720:480,setfield=tff -flags +ildct+ilme -c:v mpeg2video -b:v 8M",
        1,
    ),
    "1080p.mp4": ("-t 10 -c copy", 1),
    "4k.mov": (f"-ss 20 -t 2 -vf {TO_HLG} {HEVC}", 5),
    "two-hours.mp4": (f"-vf fps=1,scale=640:360 {H264}", 120),
}


def generate_videos(images: Path, directory: Path) -> None:
    """Generate the videos that do not exist yet."""
    if not (directory / BASE_VIDEO).exists():
        with atomic_write(directory / BASE_VIDEO) as temporary_path:
            _render_base_video(images, temporary_path)
    for name, (options, repeat_count) in DERIVED.items():
        if not (directory / name).exists():
            once = directory / f"once-{name}"
            _run_ffmpeg("-i", directory / BASE_VIDEO, *options.split(), once)
            with atomic_write(directory / name) as temporary_path:
                if repeat_count == 1:
                    once.rename(temporary_path)
                else:
                    _run_ffmpeg(
                        "-stream_loop",
                        str(repeat_count - 1),
                        "-i",
                        once,
                        "-c",
                        "copy",
                        temporary_path,
                    )
                    once.unlink()


def _render_base_video(images: Path, file: Path) -> None:
    """A new frame each second, drifting and with sensor noise, so that no two frames are alike."""
    image_files = sorted(images.glob("*.jpg"))
    rng = np.random.default_rng(0)
    noise = rng.normal(128, 2, (600, 1020, 3)).astype(np.uint8)
    command = (
        f"ffmpeg -v error -y -f rawvideo -pix_fmt bgr24 -s 960x540 -r {FPS} -i - "
        f"-vf scale={SIZE[0]}:{SIZE[1]}:out_color_matrix=bt709 -colorspace bt709 -pix_fmt yuv420p "
        f"{H264}"
    )
    with subprocess.Popen([*command.split(), file], stdin=subprocess.PIPE) as encoder:
        assert encoder.stdin
        for second in range(SECONDS):
            image = cv2.imread(str(image_files[second * len(image_files) // SECONDS]))
            assert image is not None
            for phase in np.linspace(0, np.pi, FPS):
                drift = np.array([[1, 0, 12 * np.cos(phase)], [0, 1, 8 * np.sin(phase)]])
                moved = cv2.warpAffine(image, drift, (960, 540), borderMode=cv2.BORDER_REFLECT)
                top, left = rng.integers(0, 60, 2)
                grain = noise[top : top + 540, left : left + 960]
                encoder.stdin.write(cv2.addWeighted(moved, 1, grain, 1, -128).tobytes())


def _run_ffmpeg(*arguments: str | Path) -> None:
    subprocess.run(["ffmpeg", "-v", "error", "-y", *arguments], check=True)
