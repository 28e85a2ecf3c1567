import json
import re

from phacobox.storage.annotations import CaseRating, FlagReview, ItemScore
from phacobox.web.baseline import MetricComparison


def get_chart_values(page, metric="Duration"):
    chart = page.split(f'aria-label="{metric} by case"')[1].split("</svg>")[0]
    return re.findall(r"<title>.*?: (.*?)</title>", chart)


def make_rating(by, score):
    scores = [ItemScore(item="Entering", step="phaco", score=score)]
    return CaseRating(by=by, rubric="OSACSS", lowest=1, highest=5, scores=scores)


def make_confirmed_review(start_s):
    return FlagReview(
        kind="capsule_rupture", verdict="confirmed", start_s=start_s, end_s=start_s + 1
    )


def test_curves_count_only_own_steps_of_one_technique(site):
    site.add_case(durations={"phaco": 90}, surgeon="Trainee")
    site.add_case(durations={"phaco": 11}, surgeon="Trainee", operators={"phaco": "Teacher"})
    site.add_case(durations={"phaco": 70}, surgeon="Teacher", operators={"phaco": "Trainee"})
    site.add_case(durations={"phaco": 22}, surgeon="Trainee", technique="msics")
    site.add_case(durations={"phaco": 33}, surgeon="Fellow")
    trainee = site["Trainee"]
    assert get_chart_values(trainee.get_text("/progress?step=phaco")) == ["1:30", "1:10"]
    assert get_chart_values(
        trainee.get_text("/progress?step=phaco&technique=MSICS, simulated")
    ) == ["0:22"]
    assert len(get_chart_values(trainee.get_text("/progress?step=wounds"))) == 2
    assert "1 case done from start to end" in trainee.get_text("/progress")
    assert get_chart_values(site["Teacher"].get_text("/progress?step=phaco&surgeon=Teacher")) == [
        "0:11"
    ]


def test_clips_and_videos_without_eye_are_not_whole_cases(site):
    site.add_case(surgeon="Trainee")
    clip, blank = site.add_case(surgeon="Trainee"), site.add_case(surgeon="Trainee")
    site["Trainee"].post_form(f"/cases/{clip}/steps", step="phaco", start="10", end="20")
    (site.store.get_case_directory(blank).path / "result.json").write_text(
        json.dumps(site.load_result(blank) | {"eye_seen": False, "steps": [], "step_metrics": []})
    )
    site.store.index.update_cases(blank)
    page = site["Trainee"].get_text("/progress")
    assert (
        "1 case done from start to end" in page and "0 of 1;" in page and "1 clip, 0 with" in page
    )
    assert get_chart_values(site["Trainee"].get_text("/progress?step=phaco"))[1] == "0:10"


def test_complication_is_attributed_to_step_operator(site, simulated_video):
    _, start_s, end_s = next(step for step in simulated_video.script.steps if step[0] == "phaco")
    taken_over = {"surgeon": "Trainee", "operators": {"phaco": "Teacher"}}
    site.add_case(reviews=[make_confirmed_review(end_s + 0.1)], **taken_over)
    site.add_case(
        reviews=[make_confirmed_review(1), make_confirmed_review(start_s - 3)], **taken_over
    )
    site.add_case([("iris_prolapse", 2, 3)], surgeon="Trainee")
    site.add_case(surgeon="Trainee")
    page = site["Trainee"].get_text("/progress")
    assert "25.0%" in page and "1 of 4; 95% interval 4.6 to 69.9%" in page
    assert "Flags still to review</small><strong>1<" in page
    assert "1 of 2;" in site["Teacher"].get_text("/progress?surgeon=Teacher")
    assert "2 of 4; too few surgeons for an interval" in site["Teacher"].get_text("/progress")


def test_rating_correlation_excludes_self_ratings(site):
    for score in range(1, 6):
        ratings = [make_rating("Teacher", score), make_rating("Trainee", 6 - score)]
        site.add_case(durations={"phaco": 100 - 10 * score}, surgeon="Trainee", ratings=ratings)
    for client in (site["Trainee"], site["Teacher"]):
        page = client.get_text("/progress")
        assert "OSACSS ratings against metrics: Phaco" in page and "−1.00; 95%" in page


def test_baseline_uses_same_operators_earlier_steps(site):
    for duration_s in (300, 100, 120):
        early = site.add_case(durations={"phaco": duration_s}, surgeon="Trainee")
    site.add_case(durations={"phaco": 5}, surgeon="Trainee", operators={"phaco": "Teacher"})
    site.add_case(durations={"phaco": 5}, surgeon="Trainee", technique="msics")
    case_id = site.add_case(durations={"phaco": 60}, surgeon="Trainee")
    site.add_case(durations={"phaco": 5}, surgeon="Trainee")
    page = site["Trainee"].get_text(f"/cases/{case_id}")
    assert '<span class="better">1:00</span><small>usually 2:00</small>' in page
    assert "</span><small>usually" not in site["Trainee"].get_text(f"/cases/{early}")


def test_clips_alone_give_no_complication_rate(site):
    clip = site.add_case(surgeon="Trainee", reviews=[make_confirmed_review(12)])
    site["Teacher"].post_form(f"/cases/{clip}/steps", step="phaco", start="10", end="16")
    page = site["Trainee"].get_text("/progress")
    assert "1 clip, 1 with a confirmed complication" in page
    assert "Not measured" in page and "95% interval" not in page


def test_improvement_is_highlighted_only_if_the_displayed_values_differ():
    assert not MetricComparison("off_centre_mm", 0.36, 0.44).is_better
    assert MetricComparison("off_centre_mm", 0.34, 0.44).is_better
