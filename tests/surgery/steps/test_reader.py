from datetime import time

import openpyxl
import pytest

from phacobox.errors import InputError
from phacobox.surgery.steps.reader import read_steps


@pytest.fixture
def read(tmp_path):
    def reading(text):
        (tmp_path / "steps.csv").write_text(text, encoding="utf-8")
        return read_steps(tmp_path / "steps.csv")

    return reading


@pytest.mark.parametrize(
    "text",
    [
        "step,start_s,end_s\nwounds,0,5.5\nphaco,70,3725\n",
        "Case 4\n\nStep;Start (s);End (s)\r\nPHACO;70;3725\r\n;;\r\nWounds;0;5,5\r\n",
        "phase,start,end\nIncisions,0:00,0:05.5\nidle,0:06,1:10\nPhacoemulsification,1:10,1:02:05\n",
    ],
)
def test_steps_as_people_write_them(read, text):
    assert read(text) == [("wounds", 0, 5.5), ("phaco", 70, 3725)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "no steps"),
        ("polishing,1,2", "row 2.*'polishing' is not a step"),
        ("phaco,5,2", "ends after it starts"),
        ("phaco,-1,2", "0 s or later"),
        ("phaco,1,", "row 2"),
        ("phaco,1,inf", "not a number"),
        ("wounds,0,6\nphaco,5,9", "before wounds ends"),
    ],
)
def test_bad_steps_name_the_file_and_the_cause(read, rows, cause):
    with pytest.raises(InputError, match=f"steps.csv.*{cause}"):
        read(f"step,start_s,end_s\n{rows}\n")


def test_times_in_other_units_are_refused_but_a_video_may_be_cut_short(tmp_path):
    (file := tmp_path / "steps.csv").write_text("step,start_s,end_s\nphaco,02:59:00,03:46:00\n")
    assert read_steps(file, video_s=14000) == [("phaco", 10740, 13560)]
    with pytest.raises(InputError, match="the video lasts 627 s"):
        read_steps(file, video_s=627)


def test_common_headings_step_names_and_units_are_read(tmp_path):
    file = tmp_path / "steps.csv"
    file.write_text("Step,Start time,End (sec)\nIncision,0.5 s,2s\nI/A,3,4 sec\n")
    assert read_steps(file) == [("wounds", 0.5, 2), ("irrigation_aspiration", 3, 4)]


def test_spreadsheet_time_is_minutes_and_seconds_or_rejected(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["step", "start", "end"])
    book.active.append(["wounds", time(0, 0), time(0, 5)])
    for number_format in ("h:mm", "h:mm:ss"):
        book.active["C2"].number_format = number_format
        book.save(tmp_path / f"{len(number_format)}.xlsx")
    assert read_steps(tmp_path / "4.xlsx", 226) == [("wounds", 0, 5)]
    with pytest.raises(InputError, match="a spreadsheet turns"):
        read_steps(tmp_path / "7.xlsx", 226)


def test_steps_may_overrun_a_truncated_video(tmp_path):
    (file := tmp_path / "steps.csv").write_text("step,start_s,end_s\nphaco,0:00:00,0:05:01\n")
    assert read_steps(file, video_s=100) == [("phaco", 0, 301)]
