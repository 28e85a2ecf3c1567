import io
import re

from phacobox.cases.job_handlers import JobRunner
from phacobox.report.charts import plot_learning_curve
from phacobox.storage.annotations import CaseComment
from phacobox.vision.segmenter import MODEL_FILE, SHIPPED_MODEL, compute_model_name

PAGE = "/settings/tracking-model"


def upload_model(client, name, weights=None, status=200):
    """The shipped network with another doc_string, which is field 6 of an ONNX file."""
    weights = weights or (SHIPPED_MODEL / MODEL_FILE).read_bytes() + b"\x32\x01" + name[:1].encode()
    files = [(io.BytesIO(weights), MODEL_FILE), (io.BytesIO(b"<b>Gains 0.05</b>"), "MODEL_CARD.md")]
    return client.post_form(f"{PAGE}/add", status, name=name, files=files).json.get("error")


def make_selection_form(site, name):
    return {
        "model": name,
        "identity": compute_model_name(site.store.site_directory / "models" / name),
    }


def get_active_name(site):
    return (directory := site.context.config.segmentation.model) and directory.name


def roll_back(client):
    form = re.search(r'roll-back">.*?name="identity" value="(.+?)"', client.get_text(PAGE), re.S)
    return form and client.post_form(f"{PAGE}/roll-back", identity=form[1])


def test_activating_and_rolling_back(site):
    engineer = site["Engineer"]
    upload_model(engineer, "A"), upload_model(engineer, "B")
    assert get_active_name(site) is None and "&lt;b&gt;Gains 0.05" in engineer.get_text(PAGE)
    for name in "AB":
        engineer.post_form(f"{PAGE}/activate", **make_selection_form(site, name))
        assert get_active_name(site) == name
    assert site.list_events()[-1].action == "activated a segmentation model"
    assert 'model = "site/models/' in (site.store.data_directory / "phacobox.toml").read_text()
    assert "in use" in engineer.post_rejected(f"{PAGE}/remove", **make_selection_form(site, "B"))
    assert roll_back(engineer) and get_active_name(site) == "A"
    assert roll_back(engineer) and get_active_name(site) is None
    assert not roll_back(engineer)
    engineer.post_form(f"{PAGE}/remove", **make_selection_form(site, "B"))
    assert [directory.name for directory in (site.store.site_directory / "models").iterdir()] == [
        "A"
    ]


def test_invalid_models_are_rejected(site):
    engineer = site["Engineer"]
    assert "damaged" in upload_model(engineer, "A", b"not a network", 400)
    assert "name is up to" in upload_model(engineer, "../A", status=400)
    assert "already" in upload_model(engineer, "A", (SHIPPED_MODEL / MODEL_FILE).read_bytes(), 400)
    assert "choose a file" in engineer.post_rejected(f"{PAGE}/add", name="A")
    (directory := site.store.site_directory / "models" / "copied").mkdir(parents=True)
    (directory / MODEL_FILE).write_bytes(b"half a file")
    assert "damaged" in engineer.post_rejected(
        f"{PAGE}/activate", **make_selection_form(site, "copied")
    )
    assert "have changed" in engineer.post_rejected(
        f"{PAGE}/activate", model="copied", identity="other"
    )
    assert get_active_name(site) is None
    engineer.post_form(f"{PAGE}/reanalyse", 403, number_of_cases=1)
    assert site["Trainee"].get(PAGE).status_code == 403


def test_reanalysis_is_queued_and_charts_mark_model_change(site):
    teacher, text = site["Teacher"], [CaseComment(start_s=1, end_s=1, text="Steady")]
    cases = [site.add_case(surgeon="Trainee", comments=text) for _ in range(3)]
    assert "model-change" not in site["Trainee"].get_text("/progress")
    upload_model(teacher, "A")
    teacher.post_form(f"{PAGE}/activate", **make_selection_form(site, "A"))
    assert "Another model analysed 3 cases" in teacher.get_text(PAGE)

    teacher.post_form(f"{PAGE}/reanalyse", number_of_cases=2)

    assert [site.store.get_case_directory(one).load_case().todo for one in cases] == [
        [],
        ["reanalyse"],
        ["reanalyse"],
    ]
    JobRunner(site.store, site.context.config).run_job(cases[2], "reanalyse")
    assert site.load_result(cases[2])["model"] == make_selection_form(site, "A")["identity"]
    assert site.load_annotations(cases[2]).comments == text
    assert "The model changed here" in site["Trainee"].get_text("/progress")
    teacher.post_form(f"{PAGE}/reanalyse/stop")
    assert not site.store.get_case_directory(cases[1]).load_case().todo
    assert "Another model analysed 2 cases" in teacher.get_text(PAGE)


def test_model_change_is_drawn_between_cases():
    chart = plot_learning_curve([("", 60.0, None)] * 5, "duration_s", list("aabba"))
    xs = [x for x, *_ in chart.dots]
    first, second = chart.model_changes
    assert xs[1] < first < xs[2] and xs[3] < second < xs[4]
