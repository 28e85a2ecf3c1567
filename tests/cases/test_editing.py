import json

import pytest
from tests.storage.fixtures import analysed_fixture, read_files, run_jobs  # noqa: F401
from tools.soak.service_process import decode_frame_times

from phacobox.cases.editing import merge_cases, queue_reanalysis, split_case
from phacobox.cases.importer import DuplicateRecordingError, import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.cases.reports import refresh_report
from phacobox.config.schema import Config
from phacobox.errors import InputError
from phacobox.iol import Biometry
from phacobox.storage.annotations import CaseComment, FlagReview, StepAnnotation
from phacobox.storage.case import BufferSpan, Case
from phacobox.storage.segment_buffer import format_segment_name
from phacobox.storage.store import Store

KIND = "vitreous_loss"


def test_corrected_steps_change_the_metrics_and_survive_reanalysis(analysed):
    store, case_id, _ = analysed
    with store.edit_annotations(case_id) as annotations:
        annotations.steps = [StepAnnotation(step="phaco", start_s=1, end_s=9)]
    refresh_report(store, case_id)
    assert {row["step"] for row in store.get_case_directory(case_id).load_result()["metrics"]} == {
        "all",
        "phaco",
    }
    queue_reanalysis(store, case_id)
    (directory,) = run_jobs(store, case_id)
    assert directory.load_result()["steps"] == [
        {"step": "phaco", "start_s": 1, "end_s": 9, "confidence": None}
    ]


def test_reanalysis_resets_failure_counts(analysed):
    store, case_id, _ = analysed
    with store.edit_case(case_id) as case:
        case.todo, case.failures = ["reanalyse"], {"reanalyse": 3}
    queue_reanalysis(store, case_id)
    assert store.get_case_directory(case_id).load_case().state == "analysing"


def test_imported_results_include_the_date_and_biometry(analysed, tmp_path):
    store, case_id, video = analysed
    directory, biometry = (
        store.get_case_directory(case_id),
        Biometry("OS", {"w2w_mm": 12.0}).to_json(),
    )
    given = {"date": "2021-03-31", "biometry": biometry}
    (directory.path / "result.json").write_text(json.dumps(directory.load_result() | given))
    other = Store(tmp_path / "other")
    new = other.get_case_directory(import_recording(other, [video], results=directory.path))
    assert new.load_case().started_at.astimezone().date().isoformat() == "2021-03-31"
    assert (new.load_annotations().eye, new.load_annotations().biometry) == ("OS", biometry)


def test_reanalysis_is_refused_in_safe_mode(analysed):
    store, case_id, _ = analysed
    (store.data_directory / "phacobox.toml").write_text('[segmentation]\nmodle = "own"')
    with pytest.raises(InputError, match="modle"):
        queue_reanalysis(store, case_id)


def test_impossible_steps_are_not_stored(analysed):
    store, case_id, _ = analysed
    with pytest.raises(InputError), store.edit_annotations(case_id) as annotations:
        annotations.steps = [StepAnnotation(step="phaco", start_s=5, end_s=1)]
    assert store.get_case_directory(case_id).load_annotations().steps is None


def test_split_and_merge_keep_every_frame_and_comment(analysed):
    store, case_id, _ = analysed
    with store.edit_annotations(case_id) as annotations:
        annotations.surgeon, annotations.patient = "S", "P"
        annotations.comments = [CaseComment(start_s=t, end_s=t, text=f"at {t}") for t in (2, 9)]
    before, after = run_jobs(store, *split_case(store, case_id, 5.0))
    assert [len(decode_frame_times(side.find_video())) for side in (before, after)] == [25, 35]
    assert [side.load_result()["frames_analysed"] for side in (before, after)] == [25, 35]
    assert (after.load_annotations().surgeon, after.load_annotations().patient) == ("S", "")
    assert [(c.start_s, c.text) for c in after.load_annotations().comments] == [(4, "at 9")]
    (whole,) = run_jobs(store, merge_cases(store, before.path.name, after.path.name))
    assert decode_frame_times(whole.find_video()) == pytest.approx([n / 5 for n in range(60)])
    assert [comment.start_s for comment in whole.load_annotations().comments] == [2, 9]
    assert whole.load_result()["frames_analysed"] == 60 and len(store.list_cases()) == 1
    assert not list(whole.path.glob("part-*"))


def test_two_named_patients_are_not_merged(analysed):
    store, case_id, _ = analysed
    sides = split_case(store, case_id, 5.0)
    run_jobs(store, *sides)
    for side in sides:
        with store.edit_annotations(side) as annotations:
            annotations.patient = side
    with pytest.raises(InputError, match="patient"):
        merge_cases(store, *sides)
    assert len(store.list_cases()) == 2


@pytest.mark.parametrize("at_s", [-1, 0, 12, float("nan")])
def test_split_outside_the_case_is_refused(analysed, at_s):
    with pytest.raises(InputError):
        split_case(*analysed[:2], at_s)


@pytest.mark.parametrize("step_end_s", [9, 3], ids=["across the cut", "on one side"])
def test_split_then_merge_restores_the_case(analysed, step_end_s):
    store, case_id, _ = analysed
    with store.edit_annotations(case_id) as annotations:
        annotations.patient, annotations.example = "P", True
        annotations.steps = [StepAnnotation(step="phaco", start_s=1, end_s=step_end_s)]
        annotations.reviews = [FlagReview(kind=KIND, verdict="confirmed", start_s=4, end_s=7.3)]
    path = store.get_case_directory(case_id).path
    for time_s in (2, 6.4):
        image = path / "reviewed" / KIND / "present" / f"{time_s:.2f}.jpg"
        image.parent.mkdir(parents=True, exist_ok=True)
        image.write_text(f"image at {time_s}")
    images = read_files(path / "reviewed")
    earlier, later = run_jobs(store, *split_case(store, case_id, 5.0))
    assert not later.load_annotations().example
    (merged,) = run_jobs(store, merge_cases(store, earlier.id, later.id))
    assert merged.load_annotations() == annotations
    assert read_files(merged.path / "reviewed") == images


def test_merge_does_not_attribute_detected_steps_to_a_teacher(analysed):
    store, case_id, _ = analysed
    earlier, later = run_jobs(store, *split_case(store, case_id, 5.0))
    with store.edit_annotations(earlier.id) as annotations:
        annotations.steps = [StepAnnotation(step="phaco", start_s=1, end_s=4)]
        annotations.steps_by_teacher = True
    with store.edit_annotations(later.id) as annotations:
        annotations.steps_by_teacher = True  # As after a reset of a teacher's steps.
    merged_id = merge_cases(store, earlier.id, later.id)
    assert not store.get_case_directory(merged_id).load_annotations().steps_by_teacher


def test_merge_does_not_share_video_that_was_never_shared(analysed):
    store, case_id, _ = analysed
    earlier, later = run_jobs(store, *split_case(store, case_id, 5.0))
    with store.edit_annotations(earlier.id) as annotations:
        annotations.example = True
    merged_id = merge_cases(store, earlier.id, later.id)
    assert not store.get_case_directory(merged_id).load_annotations().example


@pytest.mark.parametrize("stored_at_s", [0.0, 3e8])
def test_slices_of_an_undated_case_sort_in_video_order(analysed, stored_at_s):
    store, case_id, _ = analysed
    with store.edit_case(case_id) as case:
        case.started_at, case.stored_at_s = None, stored_at_s
    first_id, third_id = split_case(store, case_id, 8.0)
    JobRunner(store, Config()).run_job(first_id, "video")
    expected_ids = [*split_case(store, first_id, 3.0), third_id]
    rows = store.list_cases()
    assert [row["id"] for row in rows] == expected_ids
    assert len({row["stored_at_s"] for row in rows}) == 3


def test_split_recording_is_a_duplicate_until_a_part_is_deleted(analysed):
    store, case_id, video = analysed
    later_id = split_case(store, case_id, 5.0)[1]
    with pytest.raises(DuplicateRecordingError, match=later_id):
        import_recording(store, [video])
    store.delete_case(later_id)
    assert import_recording(store, [video])


def test_duplicate_or_invalid_import_stores_nothing(analysed, run_cli, tmp_path):
    store, case_id, video = analysed
    with pytest.raises(DuplicateRecordingError, match=case_id):
        import_recording(store, [video])
    (tmp_path / "notes.mp4").write_text("not a video")
    status, _, error = run_cli(
        "store", "import", tmp_path / "notes.mp4", "--data", store.data_directory
    )
    assert status == 2 and "notes.mp4" in error and len(store.list_cases()) == 1


def test_import_with_results_does_not_analyse_again(analysed, run_cli, tmp_path, monkeypatch):
    store, case_id, video = analysed
    monkeypatch.setattr("phacobox.analysis.pipeline.FrameAnalyser", None)
    status, out, _ = run_cli(
        *("store", "import", video, "--data", tmp_path / "other", "--date", "2024-03-01T12:00"),
        *("--surgeon", "S", "--results", store.get_case_directory(case_id).path),
    )
    result = Store(tmp_path / "other").get_case_directory(out.strip()).load_result()
    assert (status, result["surgeon"], result["date"]) == (0, "S", "2024-03-01")
    assert result["steps"] == store.get_case_directory(case_id).load_result()["steps"]


@pytest.mark.parametrize(
    ("free_bytes", "cause"), [(10**12, "interrupted"), (10**6, "disk was full")]
)
def test_report_names_the_cause_of_missing_video(analysed, free_bytes, cause):
    store, case_id, _ = analysed
    store.get_free_bytes = lambda: free_bytes
    chunk = store.segment_buffer.begin_run("a" * 12) / format_segment_name(
        0, 12, 60, (8, 8), ".npz"
    )
    store.get_case_directory(case_id).load_observations().save(chunk)
    store.add_case(case := Case(span=BufferSpan(run="a" * 12, start_s=0, end_s=2), todo=["gather"]))
    (directory,) = run_jobs(store, case.id)
    assert cause in directory.load_result()["notices"][0]
