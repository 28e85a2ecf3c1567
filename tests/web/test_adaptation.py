import json

import pytest
from tests.flag_fixtures import fetch_real_models

from phacobox.admin import adaptation_queue
from phacobox.admin.adaptation_queue import AdaptationQueue
from phacobox.config.loader import save_config
from phacobox.constants import CLASS_INDEX
from phacobox.datasets.masks import compute_mask_iou, encode_runs
from phacobox.labelling import adaptation, pseudo_labels
from phacobox.labelling.adaptation import AdaptationJob, match_corrected_steps
from phacobox.labelling.pseudo_labels import generate_pseudo_labels
from phacobox.storage.annotations import StepAnnotation
from phacobox_models.comparison import Measure

PAGE = "/settings/tracking-model"
START = f"{PAGE}/adaptation"


def add_corrected_case(site):
    return site.add_case(teacher_fields=["steps"])


def swap_handpiece_steps(site, case_id):
    names = {"phaco": "irrigation_aspiration", "irrigation_aspiration": "phaco"}
    with site.store.edit_annotations(case_id) as annotations:
        annotations.steps = [
            StepAnnotation(step=names.get(x.step, x.step), start_s=x.start_s, end_s=x.end_s)
            for x in annotations.steps
        ]


def test_page_explains_missing_train_extra(site, monkeypatch):
    monkeypatch.setattr(adaptation_queue, "TRAIN_EXTRA_MODULES", ["no_such_module"])
    page = site["Teacher"].get_text(PAGE)
    assert "installed without PyTorch" in page and "Start adapting" not in page
    assert "without PyTorch" in site["Teacher"].post_rejected(START)


def test_teacher_starts_and_cancels(site, service, monkeypatch):
    monkeypatch.setattr(adaptation_queue, "TRAIN_EXTRA_MODULES", [])
    teacher, queue = site["Teacher"], AdaptationQueue(site.store)
    corrected, uncorrected = (
        [add_corrected_case(site), add_corrected_case(site)],
        site.add_case(teacher_fields=[]),
    )
    assert "this unit has 2" in teacher.post_rejected(START)
    corrected.append(add_corrected_case(site))
    site["Engineer"].post_form(START, 403)
    teacher.post_form(START)
    run = queue.load_run()
    assert (run.corrected_case_ids, run.uncorrected_case_ids) == (corrected[::-1], [uncorrected])
    assert run.held_out_surgeries == [sorted(corrected)[1]]
    assert "already queued" in teacher.post_rejected(START)
    assert "It runs when" in teacher.get_text(PAGE)
    service.status.storage.job, service.status.storage.job_progress = "adapt", 0.25
    assert "Adapting: 25%" in site["Engineer"].get_text(PAGE)
    queue.work_directory.mkdir()
    teacher.post_form(f"{START}/cancel")
    assert "Start adapting" in teacher.get_text(PAGE) and not queue.work_directory.exists()


def test_corrected_steps_relabel_frames_and_score_models(site, segmenter):
    directory = site.store.get_case_directory(case_id := add_corrected_case(site))

    def list_frames_with(name):
        frames = generate_pseudo_labels(directory, segmenter)
        return [frame for frame in frames if name in dict(frame.masks)]

    phaco_frames = list_frames_with("phaco")
    assert {frame.lens_state for frame in phaco_frames} == {"cataract"}
    matches = match_corrected_steps(directory, segmenter)
    assert sum(matches) > 0.7 * len(matches)
    swap_handpiece_steps(site, case_id)
    relabelled = {frame.rgb.tobytes() for frame in list_frames_with("irrigation_aspiration")}
    assert {frame.rgb.tobytes() for frame in phaco_frames} <= relabelled
    assert sum(match_corrected_steps(directory, segmenter)) < sum(matches)


@pytest.mark.slow
@pytest.mark.parametrize("wins", [False, True])
def test_job_resumes_and_offers_only_a_winner(site, monkeypatch, wins):
    from phacobox_models import export, fine_tune, training

    for _ in range(3):
        add_corrected_case(site)
    site["Teacher"].post_form(START)
    queue, trained_surgeries, fractions = AdaptationQueue(site.store), set(), []
    held_out = queue.load_run().held_out_surgeries

    def record_examples(examples, *arguments, fine_tune_model=fine_tune.fine_tune_model):
        trained_surgeries.update(example.surgery for example in examples)
        return fine_tune_model(examples, *arguments)

    def interrupt_once(fraction):
        if fraction >= 0.5 and not fractions:
            fractions.append(fraction)
            raise KeyboardInterrupt
        if fractions and fraction >= adaptation.TRAINING_PROGRESS:
            fractions.append(fraction)

    monkeypatch.setattr(fine_tune, "fine_tune_model", record_examples)
    monkeypatch.setattr(training, "SAVE_EVERY_STEPS", 1)
    monkeypatch.setattr(export, "CALIBRATION_SCENES", 4)
    monkeypatch.setattr(pseudo_labels, "FRAMES_PER_HANDPIECE_STEP", 1)
    monkeypatch.setattr(pseudo_labels, "FRAMES_PER_OTHER_STEP", 0)
    # Two training steps change little, so the verdict is set through the measures.
    monkeypatch.setattr(adaptation, "STEP_ACCURACY_MARGIN", 1)
    measure = Measure("Instrument errors", 9, 1 if wins else 9, -2)
    monkeypatch.setattr(adaptation, "compare_on_frames", lambda *_: [measure])
    job = AdaptationJob(site.store, site.context.config.segmentation, interrupt_once, steps=2)
    with pytest.raises(KeyboardInterrupt):
        job.run()
    assert queue.is_queued()
    job.run()
    assert min(fractions) == 0.5
    assert len(trained_surgeries) == 2 and trained_surgeries.isdisjoint(held_out)
    page = site["Teacher"].get_text(PAGE)
    assert "Step accuracy" in page and not queue.work_directory.exists()
    assert ("Activate Adapted 1" in page, "was discarded" in page) == (wins, not wins)
    assert site.context.config.segmentation.model is None


@pytest.mark.slow
def test_sam_propagates_a_corrected_mask(site, simulated_video, pytestconfig):
    models = fetch_real_models(pytestconfig)
    save_config(site.store.data_directory, {"second_look": {"models": models, "sam": "tiny"}})
    script, teacher = simulated_video.script, site["Teacher"]
    time_s = next(round((a + b) / 2) for name, a, b in script.steps if name == "phaco")
    url = teacher.post_form(f"/cases/{add_corrected_case(site)}/label", at=time_s).json["location"]
    assert "Save and propagate" in teacher.get_text(url)
    masks = site.context.frames.list_frames()[0].decode_masks()
    masks["lens_injector"] = masks.pop("phaco")
    runs = json.dumps({name: encode_runs(mask) for name, mask in masks.items()})
    assert teacher.post_form(f"{url}/propagate", masks=runs).json["location"] == "/labels"
    frames = site.context.frames.list_frames()
    assert [frame.label.state for frame in frames] == ["proposed"] * 2 + ["done"] + ["proposed"] * 2
    for frame in frames:
        labels = simulated_video.painter.render(script.get_scene(frame.label.time_s)).labels
        propagated = frame.decode_masks()
        assert propagated.keys() - {"other_instrument"} == masks.keys()
        assert compute_mask_iou(propagated["lens_injector"], labels == CLASS_INDEX["phaco"]) > 0.7


def test_failed_propagation_still_saves_the_frame(site):
    save_config(site.store.data_directory, {"second_look": {"sam": "off"}})
    teacher = site["Teacher"]
    url = teacher.post_form(f"/cases/{add_corrected_case(site)}/label", at=20).json["location"]
    teacher.post_form(f"{url}/propagate", masks="{}")
    assert "Propagated to 0 frames: SAM 2 is not installed" in teacher.get_text("/labels")
    assert [frame.label.state for frame in site.context.frames.list_frames()] == ["done"]


def test_static_detections_are_background(site, segmenter, monkeypatch):
    directory = site.store.get_case_directory(add_corrected_case(site))

    def list_classes():
        frames = generate_pseudo_labels(directory, segmenter)
        return {name for frame in frames for name, _ in frame.masks}

    def remove_second_instrument(rows):
        rows = rows.copy()
        rows["score"][:, CLASS_INDEX["second_instrument"]] = 0
        return rows

    assert list_classes() >= {"phaco", "second_instrument"}
    monkeypatch.setattr(pseudo_labels, "remove_static_detections", remove_second_instrument)
    assert list_classes() & {"phaco", "second_instrument"} == {"phaco"}
