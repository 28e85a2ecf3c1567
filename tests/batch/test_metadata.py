from datetime import date
from pathlib import Path

import pytest

from phacobox.batch.discovery import BatchRecording
from phacobox.batch.metadata import RecordingMetadata, read_metadata
from phacobox.batch.task import BatchTask
from phacobox.errors import InputError

NAMES = ("2019/001.mp4", "2020/001.mp4", "2020/Mu\u0308ller.MOV")


@pytest.fixture
def read_text(tmp_path):
    def read_text(text):
        (file := tmp_path / "list.csv").write_text(text, encoding="utf-8")
        return read_metadata(file, [BatchRecording(name, (Path(name),)) for name in NAMES])

    return read_text


@pytest.mark.parametrize("typed", ["müller", "MÜLLER.mov", "2020\\Müller.MOV", "./2020/Müller"])
def test_a_row_may_name_its_recording_loosely(read_text, typed):
    metadata, unmatched = read_text(
        f"List\n\nVideo,Date,Technique\n{typed},2020-05-01,MSICS\nx.mp4,,\n"
    )
    assert metadata == {NAMES[2]: RecordingMetadata(date=date(2020, 5, 1), technique="msics")}
    assert unmatched == [5]


def test_task_omits_the_patient():
    assert "007" not in repr(BatchTask(None, RecordingMetadata(patient="007"), None))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,surgeon\n001.mp4,A\n", "row 2, column file: could be 2019/001.mp4 or 2020/001.mp4"),
        ("file,surgeon\n2019/001,A\n2019/001.mp4,B\n", "row 3, column file: an earlier row"),
        ("file,date\n2019/001,01/02/2019\n", "row 2, column date"),
        ("file,date\n2019/001,0019-01-02\n", "row 2, column date: the year"),
        ("file,eye\n2019/001,both\n", "row 2, column eye"),
        ("file,technique\n2019/001,ECCE\n", "phaco or msics"),
        ("file,surgeon\nother.mp4,A\n", "no row names a recording"),
        ("file,patient\n2019/001,1.23457E+11\n", "row 2, column patient: .*has rounded"),
        ("file,doctor\n2019/001,A\n", "needs one of the columns"),
    ],
)
def test_ambiguous_rows_are_rejected(read_text, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text)


def test_common_headings_are_read_and_unused_ones_named(read_text, caplog):
    header = "File,Surgeon name,Operation date,MRN,Eye,Theatre"
    metadata, _ = read_text(f"{header}\n2019/001,'+A,31.03.21,007,OD,3\n2020/001,n/a,-,#N/A,,3\n")
    expected = RecordingMetadata(surgeon="+A", date=date(2021, 3, 31), patient="007", eye="OD")
    assert [x.model_dump() for x in metadata.values()] == [
        expected.model_dump(),
        RecordingMetadata().model_dump(),
    ]
    assert caplog.text.strip().endswith("columns not used: 'Theatre'")
