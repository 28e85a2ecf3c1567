"""Doubtful steps, unreliable tracking, and what the unit learns from a teacher's corrections."""

import json
import re

from tests.surgery.observation_builder import UNUSUAL, SyntheticCase
from tests.web.test_progress import get_chart_values

from phacobox.cases.reports import refresh_report
from phacobox.cases.step_learning import load_unit_priors, update_unit_priors
from phacobox.config.schema import Config
from phacobox.service.diagnostics import find_problems
from phacobox.service.ipc.messages import Status, StorageStatus
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE


def edit_result(site, case_id, **fields):
    file = site.store.get_case_directory(case_id).path / RESULT_FILE
    file.write_text(json.dumps(site.load_result(case_id) | fields))
    site.store.index.update_cases(case_id)


def add_real_case(site, **annotations):
    case_id = site.add_case(steps=None, **annotations)
    with site.store.edit_case(case_id) as case:
        case.simulated, case.duration_s = False, 393
    observations = SyntheticCase(393, 1).add_steps(UNUSUAL).build_observations()
    observations.save(site.store.get_case_directory(case_id).path / OBSERVATIONS_FILE)
    refresh_report(site.store, case_id)
    return case_id


def save_steps(client, case_id, steps):
    names, starts, ends = zip(*((n, str(a), str(b)) for n, a, b, *_ in steps), strict=True)
    client.post_form(
        f"/cases/{case_id}/steps", step=list(names), start=list(starts), end=list(ends)
    )


def test_doubtful_step_is_marked_and_not_charted_until_confirmed(site):
    other = site.add_case(surgeon="Trainee")
    case_id, trainee = site.add_case(surgeon="Trainee", steps=None), site["Trainee"]
    steps = site.load_result(case_id)["steps"]
    steps = [step | {"confidence": 0.79 if step["step"] == "phaco" else 0.8} for step in steps]
    edit_result(site, case_id, steps=steps, steps_given=False)
    page = trainee.get_text(f"/cases/{case_id}")
    assert "Confirm the steps" in page and "Steps to check" in trainee.get_text("/cases")
    assert re.findall(r'class="step (\w+) doubtful"', page) == ["phaco"]
    assert "doubtful here" in trainee.get_text(f"/cases/{case_id}/compare?with={other}")

    def count_points(step):
        return len(get_chart_values(trainee.get_text(f"/progress?step={step}")))

    assert (count_points("phaco"), count_points("wounds")) == (1, 2)
    save_steps(
        trainee, case_id, [(x["step"], f"{x['start_s']:.1f}", f"{x['end_s']:.1f}") for x in steps]
    )
    assert count_points("phaco") == 2 and "Doubtful" not in trainee.get_text(f"/cases/{case_id}")
    assert {step["confidence"] for step in site.load_result(case_id)["steps"]} == {None}


def test_health_warns_when_most_recent_cases_are_tracked_badly(site):
    def add_cases(*qualities):
        for quality in qualities:
            with site.store.edit_case(case_id := site.add_case()) as case:
                case.simulated = False
            edit_result(site, case_id, tracking_quality=quality)
        storage = StorageStatus(recent_tracking=site.store.list_recent_tracking_qualities(10))
        problems = find_problems(Status(storage=storage), Config(), [])
        return [problem.message for problem in problems if problem.code == "tracking"]

    assert not add_cases("poor", "limited")
    assert "3 of the last 3" in add_cases("limited")[0]
    assert not add_cases("good", "good", "good")


def test_a_teachers_corrections_improve_later_cases(site):
    def get_steps(case_id):
        return [(x["step"], x["start_s"], x["end_s"]) for x in site.load_result(case_id)["steps"]]

    case_ids = [add_real_case(site, surgeon="Trainee") for _ in range(3)]
    expected = ("hydrodissection", 41, 90)
    assert expected not in get_steps(case_ids[0])
    for name in ("Trainee", "Teacher"):
        for case_id in case_ids:
            save_steps(site[name], case_id, UNUSUAL)
        update_unit_priors(site.store)
        is_adapted = bool(load_unit_priors(site.store.site_directory).get_priors_by_model())
        assert is_adapted == (name == "Teacher")
    assert expected in get_steps(add_real_case(site))
    site.store.delete_case(case_ids[0])
    update_unit_priors(site.store)
    assert expected not in get_steps(add_real_case(site))
