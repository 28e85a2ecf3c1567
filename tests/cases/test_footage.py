import pytest

from phacobox.cases.footage import collect_footage
from phacobox.storage.case import BufferSpan, Case
from phacobox.storage.retention_clock import CLOCK_FILE, RetentionClock
from phacobox.storage.segment_buffer import format_segment_name
from phacobox.storage.store import Store

RUN = "a" * 12


@pytest.mark.parametrize(("free_bytes", "expected_s"), [(10**12, [10, 5]), (10**6, [5])])
def test_low_disk_drops_only_video_in_which_analysis_found_no_case(
    tmp_path, free_bytes, expected_s
):
    store = Store(tmp_path)
    store.get_free_bytes = lambda: free_bytes
    RetentionClock().save(tmp_path / CLOCK_FILE)
    directory = store.segment_buffer.begin_run(RUN)
    for start_s in range(20):
        (directory / format_segment_name(start_s, start_s + 1, 5, (8, 8), ".ts")).touch()
    (directory / format_segment_name(0, 15, 75, (8, 8), ".npz")).touch()
    span = BufferSpan(run=RUN, start_s=10, end_s=15)
    store.add_case(Case(span=span, todo=["video", "erase"]))
    collect_footage(store, RUN, 100)
    durations_s = [row["duration_s"] for row in store.list_cases("footage")]
    assert sorted(durations_s, reverse=True) == expected_s
    assert len(store.segment_buffer.list_files(span, ".ts")) == 5
