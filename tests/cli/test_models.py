import cv2
import numpy as np
import pytest
from tests.flag_fixtures import (
    add_colour_vision,
    fetch_real_models,
    make_answer_json,
    run_vlm_server,
    write_reviewed_cases,
)

from phacobox.analysis.verification.model_loader import verify_manifest, write_manifest
from phacobox.analysis.verification.qualification import (
    Qualification,
    load_qualified_kinds,
    score_sam,
)
from phacobox.analysis.verification.qualification_examples import (
    generate_synthetic_examples,
    load_reviewed_examples,
    save_reviewed_example,
)
from phacobox.errors import InputError
from phacobox.surgery.complications.kinds import RUPTURE
from phacobox.surgery.complications.verification_result import (
    VERIFICATION_FILE,
    FlagVerification,
    VerificationResult,
)
from phacobox.util.files import compute_sha256
from phacobox.vision.vlm_client import VlmClient
from phacobox_models import download as fetch
from phacobox_models.pinned_models import PinnedModel

GREY = cv2.imencode(".jpg", np.full((64, 64, 3), 128, np.uint8))[1].tobytes()


def answer_correctly(_, jpeg):
    """Answer correctly on the synthetic examples and on those of `write_reviewed_cases`."""
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
    negatives = {example.jpeg for example in generate_synthetic_examples() if not example.present}
    is_present = image.mean() > 128 if len(image) == 64 else jpeg not in negatives
    return make_answer_json("yes" if is_present else "no")


@pytest.fixture
def check(run_cli, tmp_path):
    def check(answer):
        (tmp_path / "cases").mkdir(exist_ok=True)
        with run_vlm_server(answer) as server:
            command = "models", "check", "--models", tmp_path, "--vlm-url", server.url
            status, out, _ = run_cli(*command, "--examples", tmp_path / "cases")
            with VlmClient.from_server(server.url, "", "", 120) as vlm:
                return status, out, load_qualified_kinds(vlm.identity, tmp_path, None)

    return check


def test_only_reviewed_flags_qualify_and_only_for_their_kind(check, tmp_path):
    write_reviewed_cases(tmp_path / "cases", RUPTURE, present=True)
    status, out, kinds = check(add_colour_vision(answer_correctly))
    assert (status, kinds) == (0, []) and out.count("found 5 of 5, cleared 5 of 5") == 3
    write_reviewed_cases(tmp_path / "cases", RUPTURE, present=False)
    assert check(add_colour_vision(answer_correctly))[::2] == (0, [RUPTURE])


@pytest.mark.parametrize(
    "answer",
    [make_answer_json("yes"), make_answer_json("no"), make_answer_json("unsure"), "I cannot say."],
)
def test_a_constant_answer_fails(check, answer):
    status, out, kinds = check(add_colour_vision(lambda *_: answer))
    assert (status, kinds) == (1, []) and "FAILED" in out


def test_a_model_that_ignores_images_fails(check):
    status, out, _ = check(lambda *_: '{"colour": "green"}')
    assert status == 1 and "FAILED on the colour test" in out


@pytest.mark.parametrize("positive_score, expected", [(1.5, [RUPTURE]), (0.2, [])])
def test_sam_qualifies_on_its_stored_scores(tmp_path, positive_score, expected):
    for present, score in ((True, positive_score), (False, 0.1)):
        flags = [FlagVerification(RUPTURE, 12.0, sam_score=score)]
        for case in write_reviewed_cases(tmp_path, RUPTURE, present):
            VerificationResult(looks=flags, sam_identity="tiny").save(case / VERIFICATION_FILE)
    examples = load_reviewed_examples(tmp_path)
    assert Qualification(True, score_sam("tiny", examples)).kinds == expected
    assert Qualification(True, score_sam("other weights", examples)).kinds == []


def test_each_case_and_each_image_counts_once(tmp_path):
    (case,) = write_reviewed_cases(tmp_path, RUPTURE, present=False, case_count=1)
    save_reviewed_example(case, RUPTURE, 30.0, GREY, present=False)
    (directory := tmp_path / RUPTURE / "present").mkdir(parents=True)
    for name in ("original.jpg", "copy.jpg"):
        (directory / name).write_bytes(GREY)
    assert [example.present for example in load_reviewed_examples(tmp_path)] == [True, False]


def test_fetch_downloads_no_vlm_by_default(run_cli, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fetch, "fetch_models", lambda *arguments: calls.append(arguments))
    assert run_cli("models", "fetch", "--models", tmp_path)[0] == 0
    assert calls == [(tmp_path, "tiny", "off")]


def test_a_review_can_be_changed_and_withdrawn(tmp_path):
    for present, expected in ((True, [True]), (False, [False]), (None, [])):
        save_reviewed_example(tmp_path, RUPTURE, 3.0, GREY, present)
        assert [example.present for example in load_reviewed_examples(tmp_path)] == expected


def test_empty_directory_and_corrupt_copy_are_rejected(run_cli, tmp_path):
    status, _, err = run_cli("models", "check", "--models", tmp_path)
    assert status == 2 and "no models here" in err
    (directory := tmp_path / "vlm").mkdir()
    (directory / "model.gguf").write_bytes(b"whole")
    write_manifest(directory, "somewhere")
    (directory / "model.gguf").write_bytes(b"who")
    status, _, err = run_cli("models", "check", "--models", tmp_path)
    assert status == 2 and "model.gguf: missing or changed" in err


def test_fetch_keeps_only_files_with_the_pinned_checksum(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    published, downloads = tmp_path / "published", []
    published.write_bytes(b"weights")
    pin = PinnedModel("maker/model", "abc", {"a.gguf": compute_sha256(published)})

    def download(repository, name, revision, local_dir, token):
        assert token is False
        downloads.append(revision)
        local_dir.mkdir(exist_ok=True)
        (local_dir / name).write_bytes(published.read_bytes())

    monkeypatch.setattr(hub, "hf_hub_download", download)
    for _ in range(2):
        fetch.fetch_model(pin, tmp_path / "good", fetch._move_gguf_files)
    assert (verify_manifest(tmp_path / "good"), downloads) == ("maker/model@abc", ["abc"])
    published.write_bytes(b"swapped")
    with pytest.raises(InputError, match="pinned checksum"):
        fetch.fetch_model(pin, tmp_path / "bad", fetch._move_gguf_files)
    assert not (tmp_path / "bad").exists()


def test_fetch_does_not_replace_user_files(tmp_path):
    (tmp_path / "own.gguf").write_bytes(b"fine-tuned")
    with pytest.raises(InputError, match="not fetched"):
        fetch.fetch_model(PinnedModel("maker/model", "abc", {}), tmp_path, fetch._move_gguf_files)
    assert (tmp_path / "own.gguf").exists()


@pytest.mark.slow
def test_real_model_passes_colour_test_but_does_not_qualify(run_cli, request):
    pytest.importorskip("llama_cpp")
    options = "--models", fetch_real_models(request.config), "--vlm-timeout", 1800
    status, out, err = run_cli("models", "check", *options)
    assert status == 1, out + err
    assert "SAM 2 (sam2.1-tiny): passed" in out and ": passed on the colour test" in out
