"""The order in which the parts of a case were recorded."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from phacobox.errors import InputError
from phacobox.video.fingerprint import read_creation_time

# GoPro puts the chapter before the recording number: GH010041, GH020041, GH010042.
GOPRO_NAME = re.compile(r"G(?:OPR|[HXLP](?P<chapter>\d\d))(?P<number>\d{4})", re.I)
MAX_TIME_SPAN = timedelta(hours=12)  # Beyond it, a part was dated by a later export.


def sort_parts(files: Sequence[Path], names: Sequence[str] = ()) -> list[Path]:
    """Sort by GoPro file name or else by creation time. Without either, keep the given order.

    `names` are the original names of `files`, if those were renamed.
    """
    matches = [GOPRO_NAME.fullmatch(Path(name).stem) for name in names or files]
    keys = [(match["number"], match["chapter"] or "") for match in matches if match]
    if len(keys) == len(files):
        return sorted(files, key=dict(zip(files, keys, strict=True)).__getitem__)
    with suppress(InputError, OSError):  # The reader reports an unreadable file.
        times = {x: time for x in files if len(files) > 1 and (time := read_creation_time(x))}
        ordered = sorted(times, key=times.__getitem__)
        if len(ordered) == len(files) and times[ordered[-1]] - times[ordered[0]] < MAX_TIME_SPAN:
            return ordered
    return list(files)
