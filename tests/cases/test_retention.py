import time

import pytest
from tests.storage.fixtures import analysed_fixture, run_jobs  # noqa: F401

from phacobox.admin.audit_log import AuditLog
from phacobox.cases.editing import split_case
from phacobox.cases.retention import apply_retention, count_expired
from phacobox.config.schema import RetentionSettings
from phacobox.storage.annotations import FlagReview
from phacobox.storage.case import Case
from phacobox.storage.retention_clock import CLOCK_FILE, DAY_S, RetentionClock, convert_wall_time
from phacobox.surgery.observations import Observations

MONTH = RetentionSettings(rule="by_age", video_days=30)
MORE_THAN_THE_DISK = 10**18


def test_expired_video_and_images_are_deleted_and_metrics_are_kept(analysed):
    store, case_id, _ = analysed
    directory = store.get_case_directory(case_id)
    metrics = directory.load_result()["metrics"]
    apply_retention(store, MONTH, 29 * DAY_S, 0)
    assert directory.find_video() and "image/jpeg" in (directory.path / "report.html").read_text()
    apply_retention(store, MONTH, 31 * DAY_S, 0)
    assert not directory.find_video() and directory.load_result()["metrics"] == metrics
    assert "image/jpeg" not in (directory.path / "report.html").read_text()
    assert not Observations.load(directory.path / "observations.npz").stills
    assert AuditLog(store).find_events(1)[0][0][1:4] == (
        "The retention rule",
        "deleted the video",
        case_id,
    )


@pytest.mark.parametrize(
    ("name", "value", "kept"),
    [
        ("starred", True, True),
        (
            "reviews",
            [FlagReview(kind="vitreous_loss", verdict="confirmed", start_s=1, end_s=2)],
            True,
        ),
        (
            "reviews",
            [FlagReview(kind="vitreous_loss", verdict="dismissed", start_s=1, end_s=2)],
            False,
        ),
    ],
)
@pytest.mark.parametrize("rule", [MONTH, RetentionSettings(rule="by_space")], ids=["age", "space"])
def test_stars_and_confirmed_complications_are_exempt(analysed, rule, name, value, kept):
    store, case_id, _ = analysed
    with store.edit_annotations(case_id) as annotations:
        setattr(annotations, name, value)
    apply_retention(store, rule, 999 * DAY_S, MORE_THAN_THE_DISK)
    assert bool(store.get_case_directory(case_id).find_video()) == kept


@pytest.mark.parametrize("rule", ["unset", "keep_all"])
def test_rules_that_keep_everything_delete_nothing(analysed, rule):
    store, case_id, _ = analysed
    store.add_case(Case(kind="footage"))
    apply_retention(store, RetentionSettings(rule=rule), 9999 * DAY_S, MORE_THAN_THE_DISK)
    assert store.get_case_directory(case_id).find_video() and store.list_cases("footage")


@pytest.mark.parametrize(("rule", "expected_count"), [("by_age", 2), ("by_space", 1)])
def test_count_equals_what_the_rule_deletes(analysed, monkeypatch, rule, expected_count):
    store, settings = analysed[0], RetentionSettings(rule=rule)
    monkeypatch.setattr(store, "get_free_bytes", lambda: 10**12)
    RetentionClock(elapsed_s=999.5 * DAY_S).save(store.data_directory / CLOCK_FILE)
    for day in (992, 993):
        store.add_case(Case(kind="footage", stored_at_s=day * DAY_S))
    assert count_expired(store, settings) == expected_count
    apply_retention(store, settings, 999.5 * DAY_S, 0)
    assert len(AuditLog(store).find_events(9)[0]) == expected_count
    assert [row["stored_at_s"] for row in store.list_cases("footage")] == [993 * DAY_S]


def test_by_space_deletes_the_oldest_video_and_no_more_than_required(analysed):
    store, case_id, _ = analysed
    first, second = run_jobs(store, *split_case(store, case_id, 5))
    store.get_free_bytes = lambda: 10**9
    apply_retention(store, RetentionSettings(rule="by_space"), 2 * DAY_S, 10**9 + 1)
    assert not first.find_video() and second.find_video()


@pytest.mark.parametrize("edit", ["unstar", "split"])
def test_video_that_loses_its_exemption_is_kept_for_seven_days(analysed, edit):
    store, case_id, _ = analysed
    RetentionClock(elapsed_s=100 * DAY_S).save(store.data_directory / CLOCK_FILE)
    review = FlagReview(kind="vitreous_loss", verdict="confirmed", start_s=1, end_s=2)
    with store.edit_annotations(case_id) as annotations:
        annotations.starred, annotations.reviews = edit == "unstar", [review] * (edit == "split")
    if edit == "split":
        case_id = split_case(store, case_id, 5)[1]
    with store.edit_annotations(case_id) as annotations:
        annotations.starred = False
    (directory,) = run_jobs(store, case_id)
    apply_retention(store, MONTH, 106 * DAY_S, 0)
    assert directory.find_video()
    apply_retention(store, MONTH, 108 * DAY_S, 0)
    assert not directory.find_video()


@pytest.mark.parametrize(
    ("jump_days", "credited_days"), [(3, 3), (-57 * 365, 0), (30 * 365, 0), (-1, 0)]
)
def test_downtime_counts_and_a_date_jump_does_not(jump_days, credited_days):
    clock = RetentionClock(elapsed_s=100, wall_s=1.8e9)
    assert clock.get_elapsed_at(1.8e9 + jump_days * DAY_S) == 100 + credited_days * DAY_S


def test_failed_job_does_not_block_retention(analysed):
    store, case_id, _ = analysed
    with store.edit_case(case_id) as case:
        case.todo, case.failures = ["second_look"], {"second_look": 3}
    apply_retention(store, MONTH, 31 * DAY_S, 0)
    assert (
        not store.get_case_directory(case_id).find_video()
        and store.get_case_directory(case_id).load_case().state == "ready"
    )


def test_unset_system_date_converts_to_none():
    assert convert_wall_time(86400) is None and convert_wall_time(1.8e9).year == 2027


def test_lost_clock_resumes_from_the_newest_case(analysed):
    store, _, _ = analysed
    store.add_case(Case(stored_at_s=500))
    RetentionClock(elapsed_s=900, wall_s=time.time()).save(store.data_directory / CLOCK_FILE)
    assert store.get_elapsed_s() >= 900
    (store.data_directory / CLOCK_FILE).write_text("")
    assert store.get_elapsed_s() == 500
