import shutil

from tests.storage.fixtures import analysed_fixture  # noqa: F401
from tools.soak.service_process import ServiceProcess

from phacobox.cases.editing import queue_reanalysis
from phacobox.config.loader import save_config
from phacobox.vision.segmenter import SHIPPED_MODEL


def test_reanalysis_waits_for_the_configured_model_and_health_says_why(analysed):
    store, case_id, _ = analysed
    result_file = store.get_case_directory(case_id).path / "result.json"
    mtime_ns, model = result_file.stat().st_mtime_ns, store.site_directory / "missing-model"
    save_config(store.data_directory, {"segmentation": {"model": model}})
    queue_reanalysis(store, case_id)

    def find_problem():
        problems = service.get_status().problems
        return next((problem for problem in problems if problem.code == "job_waiting"), None)

    with ServiceProcess(store.data_directory, "none") as service:
        assert "missing-model" in service.wait_until(find_problem).message
        case = store.get_case_directory(case_id).load_case()
        assert (case.todo, case.failures) == (["reanalyse"], {})
        assert result_file.stat().st_mtime_ns == mtime_ns
        shutil.copytree(SHIPPED_MODEL, model)
        service.wait_until(lambda: not find_problem())
