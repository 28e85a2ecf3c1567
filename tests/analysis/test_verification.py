import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from tests.flag_fixtures import (
    SIGN_SPANS_S,
    add_colour_vision,
    fetch_real_models,
    make_answer_json,
    mark_qualified,
    run_vlm_server,
    write_complicated_case,
)

from phacobox.analysis.pipeline import observe_video
from phacobox.analysis.verification.verifier import FlagVerifier
from phacobox.config.verification import VerificationSettings
from phacobox.surgery.complications.flags import find_complications
from phacobox.surgery.complications.kinds import KINDS
from phacobox.surgery.complications.verification_result import VerificationResult
from phacobox.video.reader import VideoReader
from phacobox.video.seek import make_interval_reader


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_complicated_case(tmp_path_factory.mktemp("flags") / "case.mp4")


@pytest.fixture(scope="module")
def observations(video, segmenter):
    return observe_video(VideoReader([video]), segmenter)


@pytest.fixture
def verify(video, observations, segmenter, tmp_path):
    def verify(case_observations=observations, on_progress=lambda *_: None, **options):
        settings = VerificationSettings(**{"models": tmp_path, **options})
        file = tmp_path / "verification.npz"
        verifier = FlagVerifier(
            make_interval_reader([video], [0]), segmenter, settings, on_progress
        )
        verifier.verify_flags(case_observations, [], file)
        return find_complications(case_observations, [], VerificationResult.load(file))

    return verify


@pytest.fixture
def analyze(run_cli, video, tmp_path):
    def analyze(*options):
        steps = tmp_path / "steps.csv"
        steps.write_text("step,start_s,end_s\nirrigation_aspiration,0,14\n")
        status, *_ = run_cli("analyze", video, "--out", tmp_path, "--steps", steps, *options)
        assert status == 0
        result = json.loads((tmp_path / "result.json").read_text())
        return result, (tmp_path / "report.html").read_text()

    return analyze


def list_verdicts(complications):
    return [flag.verdict for flag in complications.flags]


def test_without_models_flags_are_unverified_and_have_images(verify):
    complications = verify()
    assert [flag.kind for flag in complications.flags] == list(KINDS)
    for flag in complications.flags:
        assert (flag.start_s, flag.end_s) == pytest.approx(SIGN_SPANS_S[flag.kind], abs=0.7)
        assert cv2.imdecode(np.frombuffer(flag.image, np.uint8), 1).shape == (512, 512, 3)
    assert (list_verdicts(complications), complications.pending_flags) == (["unverified"] * 3, [])


def test_only_a_qualified_vlm_decides_verdicts(verify, tmp_path):
    with run_vlm_server(
        add_colour_vision(lambda prompt, _: make_answer_json("yes" if "torn" in prompt else "no"))
    ) as server:
        unqualified = verify(vlm_url=server.url)
        assert list_verdicts(unqualified) == ["unverified"] * 3
        assert all("does not count" in flag.reason for flag in unqualified.flags)
        mark_qualified(tmp_path, server)
        assert list_verdicts(verify(vlm_url=server.url)) == ["dismissed", "confirmed", "dismissed"]


def test_qualified_vlm_that_fails_colour_test_is_ignored(verify, tmp_path):
    with run_vlm_server(
        lambda prompt, _: '{"colour": "green"}' if "colour" in prompt else make_answer_json("no")
    ) as server:
        mark_qualified(tmp_path, server)
        complications = verify(vlm_url=server.url)
    assert list_verdicts(complications) == ["unverified"] * 3
    assert "fails the colour test" in complications.verification.notices[0]


def test_failed_models_leave_notices_and_the_flags(verify, tmp_path):
    (tmp_path / "sam2.1-tiny").mkdir()
    with run_vlm_server(None) as server:
        server.status = 500
        complications = verify(vlm_url=server.url)
    assert list_verdicts(complications) == ["unverified"] * 3
    assert [notice[:7] for notice in complications.verification.notices] == ["SAM 2 c", "The VLM"]


def test_interrupted_verification_resumes(verify):
    def interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with run_vlm_server(lambda *_: make_answer_json("yes")) as server:
        with pytest.raises(KeyboardInterrupt):
            verify(on_progress=interrupt, vlm_url=server.url)
        assert all(flag.answer for flag in verify(vlm_url=server.url).flags)
    assert len(server.requests) == 3


def test_with_no_flag_no_model_is_opened(verify, observations):
    with run_vlm_server(None) as server:
        verify(replace(observations, risks=observations.risks[:0]), vlm_url=server.url)
    assert server.paths == []


def test_the_report_is_written_first_and_then_updated(analyze, tmp_path):
    waiting = []

    def answer_prompt(*_):
        waiting.append("not yet reached 3 of the 3" in (tmp_path / "report.html").read_text())
        return make_answer_json("yes", reason="<script>alert(1)</script>")

    with run_vlm_server(answer_prompt) as server:
        result, report = analyze("--vlm-url", server.url, "--models", tmp_path)
    assert waiting == [True] * 3
    assert [flag["vlm"]["verdict"] for flag in result["flags"]] == ["yes"] * 3
    assert "&lt;script&gt;" in report and "<script>alert" not in report
    assert "It is not qualified" in report and report.count('<img src="data:') >= 3

    result, report = analyze("--models", tmp_path)  # The earlier verification is discarded.
    assert [flag["vlm"] for flag in result["flags"]] == [None] * 3
    assert "SAM 2 did not run" in report


@pytest.mark.slow
def test_real_sam_and_a_real_vlm_end_to_end(analyze, request):
    pytest.importorskip("llama_cpp")
    result, _ = analyze("--models", fetch_real_models(request.config), "--vlm-timeout", 900)
    assert result["second_look"]["notices"] == []
    assert [(x["kind"], x["verdict"]) for x in result["flags"]] == [
        (x, "unverified") for x in KINDS
    ]
    assert all(flag["sam_score"] >= 1 and flag["vlm"]["reason"] for flag in result["flags"])


@pytest.mark.slow
def test_sam_can_track_the_whole_case(verify, observations, request):
    start = replace(observations, source=replace(observations.source, duration_s=3.4))
    start.risks = observations.risks[:0]  # Any flag then comes from SAM 2.
    complications = verify(
        start, models=fetch_real_models(request.config), whole_case=True, vlm="off"
    )
    assert [flag.kind for flag in complications.flags] == [KINDS[0]]
    assert len(complications.verification.risks) == 18
