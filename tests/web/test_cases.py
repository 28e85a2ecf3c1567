import csv
import io
import re

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phacobox.cases.job_handlers import JobRunner
from phacobox.config.schema import Config
from phacobox.errors import InputError
from phacobox.storage.case import BufferSpan, Case
from phacobox.storage.segment_buffer import format_segment_name
from phacobox.surgery.observations import Observations, create_empty_frames
from phacobox.video.mpegts import mux_segment
from phacobox.web import forms
from phacobox.web.template_filters import format_precise_time

PROLAPSE = ("iris_prolapse", 20.0, 24.0)
SCRIPT = '<script>alert("x")</script>'
BIOMETRY = {
    "eye": "OD",
    "al_mm": "23,5",
    "lt_mm": "4.5",
    "leq_mm": "4.2",
    "decentration_mm": "0.2",
    "decentration_axis_deg": "180",
    "tilt_deg": "5",
    "tilt_axis_deg": "193",
}


def list_case_ids(client, query=""):
    return re.findall(r'href="/cases/([0-9a-f]{12})"', client.get_text(f"/cases?{query}"))


def get_step_row(site, case_id, step):
    return next(row for row in site.load_result(case_id)["step_metrics"] if row["step"] == step)


def get_rubric_version(client, case_id):
    return re.search(r'name="rubric" value="(\w+)"', client.get_text(f"/cases/{case_id}"))[1]


def test_case_list_filters(site):
    first = site.add_case(surgeon="Trainee", patient="AB-100%", starred=True)
    second = site.add_case([PROLAPSE], surgeon="Teacher", operators={"phaco": "trainee"})
    third = site.add_case()
    teacher = site["Teacher"]
    found = {
        "": [third, second, first],
        "from=2026-03-03": [third, second],
        "from=2026-03-02&to=2026-03-03": [second, first],
        "surgeon=TRAINEE": [second, first],
        "patient=ab-1": [first],
        "patient=_": [],
        "patient=' OR 1=1 --": [],
        "flag=open": [second],
        "flag=iris_prolapse": [second],
        "flag=confirmed": [],
        "show=starred": [first],
        "show=unassigned": [third],
        "show=footage": [],
        "page=99": [third, second, first],
    }
    assert {query: list_case_ids(teacher, query) for query in found} == found
    for bad in ("from=3/2/2026", "to=9999-12-31", "flag=x", "page=-1", "page=²", "surgon=X"):
        assert teacher.get(f"/cases?{bad}").status_code == 400


def test_patient_filter_ignores_unicode_case(site):
    case_id = site.add_case(patient="ÉЖ-7")
    assert case_id in site["Teacher"].get_text("/cases?patient=éж")


def test_only_teacher_sets_date(site):
    case_id = site.add_case(surgeon="Trainee")
    for name, date in (("Trainee", None), ("Teacher", "2021-03-31")):
        site[name].post_form(f"/cases/{case_id}/details", started_at="2021-03-31T09:30")
        assert (site.load_result(case_id)["date"] == "2021-03-31") == bool(date)
    assert 'value="2021-03-31T09:30"' in site["Teacher"].get_text(f"/cases/{case_id}")
    assert "year" in site["Teacher"].post_rejected(
        f"/cases/{case_id}/details", started_at="0001-01-01"
    )


def test_upload_file_count_is_limited(site):
    files = [(io.BytesIO(b"x"), f"{number}.mp4") for number in range(101)]
    assert "at most 100 files" in site.app.test_client().post_rejected("/login", video=files)


def test_bulk_assignment_is_all_or_nothing(site):
    ids, teacher = [site.add_case(surgeon="Fellow") for _ in range(3)], site["Teacher"]
    teacher.post_rejected("/cases/assign", 404, case=[ids[0], "0" * 12], new_surgeon="Trainee")
    site["Fellow"].post_rejected("/cases/assign", 403, case=ids, new_surgeon="Trainee")
    assert list_case_ids(site["Trainee"]) == []
    teacher.post_form("/cases/assign", case=ids[:2], new_surgeon="trainee", technique="")
    teacher.post_form("/cases/assign", case=ids[1:], technique="msics")
    assert [
        (site.load_annotations(id).surgeon, site.load_annotations(id).technique) for id in ids
    ] == [
        ("Trainee", ""),
        ("Trainee", "msics"),
        ("Fellow", "msics"),
    ]


def test_upload_is_assigned_to_trainee(site, simulated_video):
    trainee, content = site["Trainee"], simulated_video.file.read_bytes()
    bad = trainee.post_rejected("/cases/upload", video=(io.BytesIO(b"no video"), "../notes.mp4"))
    assert (
        bad.startswith("“../notes.mp4”: not a video") and str(site.store.data_directory) not in bad
    )
    form = {"surgeon": "Fellow", "started_at": "2026-05-04T09:30"}
    response = trainee.post_form(
        "/cases/upload", video=(io.BytesIO(content), "Jane Doe.mp4"), **form
    )
    case_id = response.json["location"].split("/")[-1]
    page = trainee.get_text(f"/cases/{case_id}")
    assert site.load_annotations(case_id).surgeon == "Trainee" and "Mon 4 May 2026, 09:30" in page
    again = site["Fellow"].post_rejected("/cases/upload", 409, video=(io.BytesIO(content), "b.mp4"))
    assert case_id not in again
    assert not list((site.store.data_directory / "scratch").iterdir())
    assert not any(b"Jane" in f.read_bytes() for f in site.store.data_directory.rglob("*.json*"))


def test_oversized_requests_are_rejected(site, monkeypatch):
    url = f"/cases/{site.add_case()}/comments"
    assert "200 kB" in site["Teacher"].post_rejected(url, 413, comment="x" * 300_000)
    assert "2,000" in site["Teacher"].post_rejected(url, comment="x" * 2001, at="1")
    monkeypatch.setattr(site.store, "get_free_bytes", lambda: 10**7)
    large = io.BytesIO(bytes(6 * 10**6)), "a.mp4"
    assert "disk space" in site["Teacher"].post_rejected("/cases/upload", video=large)


def test_video_range_requests_are_logged_once(site, simulated_video):
    case_id = site.add_case()
    whole = site.store.get_case_directory(case_id).find_video().read_bytes()
    for start in (0, 1000, 50_000):
        headers = {"Range": f"bytes={start}-{start + 99}"}
        with site["Teacher"].get(f"/cases/{case_id}/video", headers=headers) as part:
            assert (part.status_code, part.data) == (206, whole[start : start + 100])
    assert [event.case_id for event in site.list_events() if event.action == "watched"] == [case_id]
    marks = site["Teacher"].get(f"/cases/{case_id}/marks?window=2").json
    time_s, *centre = marks["tips"]["pupil"][30]
    truth = simulated_video.painter.render(simulated_video.script.get_scene(time_s)).points["pupil"]
    assert marks["size"] == [640, 360] and centre == pytest.approx(truth, abs=12)


def test_running_case_plays_up_to_its_duration(site, simulated_video):
    run = "0" * 12
    tape = site.store.segment_buffer.begin_run(run)
    with av.open(str(simulated_video.file)) as source:
        packets = [packet for packet in source.demux(video=0) if packet.size][:30]
        in_band = av.BitStreamFilterContext("h264_mp4toannexb", source.streams.video[0])
        segment = mux_segment([x for packet in packets for x in in_band.filter(packet)], (640, 360))
    (tape / format_segment_name(0, 3, 30, (640, 360), ".ts")).write_bytes(segment)
    (tape / format_segment_name(3, 6, 30, (640, 360), ".ts")).write_bytes(segment)
    site.store.add_case(case := Case(span=BufferSpan(run=run, start_s=0), duration_s=3))
    assert "<video" in site["Teacher"].get_text(f"/cases/{case.id}")
    with site["Teacher"].get(f"/cases/{case.id}/video") as so_far:
        content = io.BytesIO(so_far.data)
    with av.open(content) as video:
        assert len(list(video.decode())) == 30
    assert site.store.get_case_directory(case.id).load_case().is_running


def test_corrected_steps_update_metrics(site):
    case_id, trainee = site.add_case(surgeon="Trainee"), site["Trainee"]
    url, steps = f"/cases/{case_id}/steps", {"step": ["wounds", "phaco"]}
    clash = trainee.post_rejected(url, **steps, start=["0", "0:04"], end=["5", "0:30"])
    assert clash == "Phaco starts at 0:04.0, before Incisions ends at 0:05.0."
    assert "not a time" in trainee.post_rejected(url, **steps, start=["0", "nan"], end=["5", "30"])
    assert "after the end" in trainee.post_rejected(
        url, **steps, start=["0", "9"], end=["5", "9:00"]
    )
    trainee.post_form(url, **steps, start=["0", "0:10,5"], end=["5", "0:30.5"])
    assert get_step_row(site, case_id, "phaco")["duration_s"] == 20
    trainee.post_form(f"{url}/reset")
    assert (
        site.load_annotations(case_id).steps is None
        and not site.load_result(case_id)["steps_given"]
    )


@given(st.floats(0, 43200))
def test_time_format_round_trips(time_s):
    assert forms.parse_case_time(format_precise_time(time_s), 43200) == pytest.approx(
        time_s, abs=0.051
    )


@pytest.mark.parametrize("typed", ["", "-1", "1:5", "1:75", "1e3", "inf", "1:2:3:4"])
def test_invalid_time_is_rejected(typed):
    with pytest.raises(InputError):
        forms.parse_case_time(typed, 43200)


def test_trainee_cannot_overrule_teacher_verdict(site):
    case_id = site.add_case([PROLAPSE], surgeon="Trainee")
    url, flag = f"/cases/{case_id}/flags", {"kind": "iris_prolapse", "start": "22"}
    site["Trainee"].post_form(url, **flag, verdict="dismissed")
    assert (
        list_case_ids(site["Teacher"], "flag=open")
        == list_case_ids(site["Teacher"], "flag=confirmed")
        == []
    )
    site["Teacher"].post_form(url, **flag, verdict="confirmed")
    for verdict in ("dismissed", "open"):
        site["Trainee"].post_rejected(url, 403, **flag, verdict=verdict)
    site["Trainee"].post_form(url, kind="vitreous_loss", start="0:30", verdict="confirmed")
    reviews = [(r.kind, r.start_s, r.verdict, r.by) for r in site.load_annotations(case_id).reviews]
    assert reviews == [
        ("iris_prolapse", 20, "confirmed", "Teacher"),
        ("vitreous_loss", 30, "confirmed", "Trainee"),
    ]
    site["Teacher"].post_form(url, **flag, verdict="open")
    assert list_case_ids(site["Teacher"], "flag=open") == [case_id]


def test_annotations_survive_reanalysis_and_index_loss(site):
    case_id, teacher = site.add_case([PROLAPSE]), site["Teacher"]
    url = f"/cases/{case_id}"
    teacher.post_form(f"{url}/flags", kind="iris_prolapse", start="22", verdict="confirmed")
    teacher.post_form(
        f"{url}/details", surgeon="Fellow", patient="P-1", eye="OD", technique="phaco"
    )
    teacher.post_form(f"{url}/steps", step="phaco", start="10", end="30")
    teacher.post_form(f"{url}/operators", phaco="Trainee")
    teacher.post_form(f"{url}/comments", comment="Steady hands", at="12")
    teacher.post_form(
        f"{url}/rating", rubric=get_rubric_version(teacher, case_id), score_0="4", score_2="5"
    )
    teacher.post_form(f"{url}/star", starred="yes")
    teacher.post_form(f"{url}/biometry", **BIOMETRY, w2w_mm="12.4")
    before = site.load_annotations(case_id)

    teacher.post_form(f"{url}/reanalyse")
    JobRunner(site.store, Config()).run_job(case_id, "reanalyse")
    for file in site.store.data_directory.glob("index.sqlite*"):
        file.unlink()

    assert site.load_annotations(case_id) == before
    page, result = site["Trainee"].get_text(url), site.load_result(case_id)
    for text in ("P-1", "Steady hands", "4.5 of 5", "by Teacher", "Predicted lens position"):
        assert text in page
    assert result["steps"] == [{"step": "phaco", "start_s": 10, "end_s": 30, "confidence": None}]
    assert result["limbus_mm"] == 12.4 and result["lens"] == before.lens
    assert list_case_ids(site["Trainee"], "flag=confirmed&show=starred") == [case_id]


def test_split_merge_and_delete(site):
    case_id, teacher = site.add_case(surgeon="Trainee", patient="P-1"), site["Teacher"]
    teacher.post_form(f"/cases/{case_id}/comments", comment="Late", at="40")
    teacher.post_form(f"/cases/{case_id}/biometry", **BIOMETRY)
    teacher.post_form(f"/cases/{case_id}/steps", step="phaco", start="5", end="15")
    teacher.post_form(f"/cases/{case_id}/split", at="0:25")
    later, earlier = list_case_ids(teacher)
    assert site.load_annotations(earlier).steps and site.load_annotations(later).steps is None
    assert site.load_annotations(earlier).lens and site.load_annotations(later).biometry is None
    assert site.load_annotations(later).comments[0].start_s == pytest.approx(15, abs=1.01)
    assert "being prepared" in teacher.get_text(f"/cases/{later}")
    for side in (earlier, later):
        JobRunner(site.store, Config()).run_job(side, "video")
    assert earlier in teacher.get_text(f"/cases/{later}")
    other_day = site.add_case()
    page = teacher.get_text(f"/cases/{later}")
    assert f'value="{earlier}"' in page and other_day not in page
    site.store.delete_case(other_day)
    teacher.post_form(f"/cases/{later}/merge", other=earlier)
    (merged,) = list_case_ids(teacher)
    assert site.load_annotations(merged).comments[0].start_s == pytest.approx(40, abs=0.2)
    teacher.post_form(f"/cases/{merged}/delete")
    assert list_case_ids(teacher) == [] and not list(site.store.cases_directory.iterdir())
    actions = [event.action for event in site.list_events()]
    assert {"viewed", "commented", "split", "merged", "deleted"} <= set(actions)
    assert "P-1" not in site.context.audit.file.read_text() + teacher.get_text("/settings/audit")


def test_user_text_is_escaped(site):
    case_id, teacher = site.add_case(), site["Teacher"]
    url = f"/cases/{case_id}"
    teacher.post_form(f"{url}/details", surgeon=SCRIPT, patient="=1+1" + SCRIPT)
    teacher.post_form(f"{url}/operators", phaco="@SUM(A1)" + SCRIPT)
    teacher.post_form(f"{url}/comments", comment=SCRIPT + "{{ 7 * 7 }}", at="1")
    teacher.post_form("/settings/users", name=SCRIPT, role="trainee")
    pages = ["/cases", url, f"{url}/report?identified=yes", f"{url}/compare", "/progress"]
    pages += [f"/progress?surgeon={SCRIPT}", "/settings/users", "/settings/audit"]
    texts = [
        *map(teacher.get_text, pages),
        teacher.post_form(f"{url}/report", identified="yes").text,
    ]
    assert all("&lt;script&gt;alert" in text and "<script>alert" not in text for text in texts)
    table = teacher.post_form("/cases/metrics.csv", identified="yes").text
    phaco = next(row for row in csv.DictReader(io.StringIO(table)) if row["step"] == "phaco")
    assert (phaco["patient"], phaco["surgeon"]) == ("'=1+1" + SCRIPT, "'@SUM(A1)" + SCRIPT)


def test_trainee_cannot_reassign_share_or_remove_others_comments(site):
    case_id = site.add_case(surgeon="Trainee")
    site["Trainee"].post_form(
        f"/cases/{case_id}/details", surgeon="Fellow", example="yes", eye="OS"
    )
    site["Teacher"].post_form(f"/cases/{case_id}/comments", comment="Slow down", at="1")
    annotations = site.load_annotations(case_id)
    assert (annotations.surgeon, annotations.example, annotations.eye) == ("Trainee", False, "OS")
    site["Trainee"].post_rejected(
        f"/cases/{case_id}/comments/remove", 403, comment=annotations.comments[0].id
    )


def test_custom_rubric_upload_and_rating(site):
    case_id, teacher = site.add_case(surgeon="Trainee"), site["Teacher"]
    scale = {"name": "Ours", "lowest_score": "2", "highest_score": "5"}

    def rubric(text):
        return io.BytesIO(text.encode()), "rubric.csv"

    bad = teacher.post_rejected(
        "/settings/rubric", rubric=rubric("item,step\nA,draping\n"), **scale
    )
    assert "rubric.csv, row 2, column step" in bad
    table = "Our rubric\nItem;Step;Guide\nRound;Capsulorhexis;2 is ragged\n\nFlow;;\n"
    teacher.post_form("/settings/rubric", rubric=rubric(table), **scale)
    url, version = f"/cases/{case_id}/rating", get_rubric_version(teacher, case_id)
    assert "from 2 to 5" in teacher.post_rejected(url, rubric=version, score_0="1")
    teacher.post_form(url, rubric=version, score_0="2", score_1="2")
    teacher.post_form(url, rubric=version, score_0="3", score_1="5")
    teacher.post_form("/settings/rubric/remove")
    assert "changed" in teacher.post_rejected(url, rubric=version, score_0="3")
    (rating,) = site.load_annotations(case_id).ratings
    scores = [(one.item, one.step, one.score) for one in rating.scores]
    assert scores == [("Round", "capsulorhexis", 3), ("Flow", "all", 5)]


def test_lens_form_predicts_and_names_invalid_field(site):
    page = site["Trainee"].post_form("/lens", **BIOMETRY).text
    depth_mm = 1.6122 + 0.0346 * 23.5 + 0.5799 * 4.2 + 0.4158 * -0.2
    assert f"{depth_mm:.2f}" in page and "Right eye (OD)" in page
    refusal = (
        site["Trainee"].post_form("/lens", 400, **BIOMETRY | {"al_mm": "2.35", "eye": ""}).text
    )
    assert "is it in cm?" in refusal and "No side" in refusal and 'value="4.2"' in refusal


def test_biometry_sets_scale_and_must_match_eye(site):
    case_id, teacher = site.add_case(eye="OS"), site["Teacher"]
    url, pupil_mm = f"/cases/{case_id}/biometry", get_step_row(site, case_id, "phaco")["pupil_mm"]
    assert "left eye" in teacher.post_rejected(url, **BIOMETRY)
    teacher.post_form(url, eye="OS", w2w_mm="12,87")
    assert get_step_row(site, case_id, "phaco")["pupil_mm"] == pytest.approx(
        1.1 * pupil_mm, rel=0.01
    )
    assert "lens" not in site.load_result(case_id)
    teacher.post_form(url, **BIOMETRY | {"eye": "OS"})
    assert (
        "Left eye (OS)" in (site.store.get_case_directory(case_id).path / "report.html").read_text()
    )
    assert "other eye" in teacher.post_rejected(f"/cases/{case_id}/details", eye="OD")
    teacher.post_form(f"{url}/remove")
    assert (
        "lens" not in site.load_result(case_id) and site.load_result(case_id)["limbus_mm"] == 11.7
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"span": BufferSpan(run="0" * 12, start_s=0)}, "being recorded"),
        ({"kind": "footage"}, "Make this a case"),
        ({"todo": ["video"], "failures": {"video": 3}}, "Analysis failed"),
        ({"video_removed": True, "doubtful_end": "The eye changed."}, "Accept the boundaries"),
    ],
)
def test_routes_handle_unanalysed_case(site, fields, expected):
    site.store.add_case(case := Case(**fields))
    teacher, url = site["Teacher"], f"/cases/{case.id}"
    assert expected in teacher.get_text(url)
    assert list_case_ids(teacher, "show=footage" if "kind" in fields else "") == [case.id]
    for path in ("video", "marks?window=0", "pictures/x.jpg", "compare", "report"):
        assert teacher.get(f"{url}/{path}").status_code == 404
    assert "not been analysed" in teacher.post_rejected(f"{url}/report")
    teacher.post_form(f"{url}/details", surgeon="Trainee")
    assert "No analysed cases" in site["Trainee"].get_text("/progress")


def test_case_without_eye_shows_notice(site):
    case_id, teacher = site.add_case(surgeon="Trainee"), site["Teacher"]
    file = site.store.get_case_directory(case_id).path / "observations.npz"
    frames = create_empty_frames(1)
    frames["size"] = 640, 360
    Observations(Observations.load(file).source, frames).save(file)
    url = f"/cases/{case_id}"
    teacher.post_form(f"{url}/details", surgeon="Trainee", technique="phaco")
    for page in (
        teacher.get_text(url),
        teacher.get_text(f"{url}/report"),
        teacher.post_form(f"{url}/report").text,
    ):
        assert "No eye was found" in page
    assert "No analysed cases yet" in site["Trainee"].get_text("/progress")


def test_search_outcomes_include_reviews(site):
    case_id, teacher = site.add_case([PROLAPSE]), site["Teacher"]
    url = f"/cases/{case_id}"

    def get_outcomes(page):
        return re.findall(r'<td class="outcome-\w+">(.*?)</td>', page)

    assert get_outcomes(teacher.get_text(url)).count("To review") == 1
    teacher.post_form(f"{url}/flags", kind="iris_prolapse", start="22", verdict="dismissed")
    teacher.post_form(f"{url}/flags", kind="vitreous_loss", start="30", verdict="confirmed")
    for page in (teacher.get_text(url), teacher.get_text(f"{url}/report")):
        outcomes = get_outcomes(page)
        assert {"Dismissed by a reviewer", "Confirmed by a reviewer"} < set(outcomes)
        assert "To review" not in outcomes
        assert '"row">Posterior capsule rupture</th>' in page and "Capsule rupture" not in page
