import pytest

from phacobox.admin.adaptation_queue import AdaptationQueue, AdaptationRun
from phacobox.service.process import WorkerConfig
from phacobox.service.workers.job_scheduler import JobScheduler
from phacobox.storage.case import Case, generate_id
from phacobox.storage.job_queue import MAX_JOB_FAILURES
from phacobox.storage.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture
def queue(store):
    AdaptationQueue(store).queue_run(AdaptationRun())
    return AdaptationQueue(store)


@pytest.fixture
def scheduler(store, queue):
    scheduler = JobScheduler(store, WorkerConfig(store.data_directory, generate_id()))
    yield scheduler
    scheduler.kill_job_process()


def poll_job_name(scheduler, operating=False, safe_mode=False):
    scheduler.poll_job_process(operating, safe_mode, 0)
    return scheduler.running_job and scheduler.running_job.request.name


def test_operation_preempts_adaptation_until_it_ends(scheduler, queue):
    assert poll_job_name(scheduler, safe_mode=True) is None
    assert poll_job_name(scheduler) == poll_job_name(scheduler) == "adapt"
    child = scheduler.running_job.child
    assert [poll_job_name(scheduler, operating=True) for _ in range(2)] == [None, None]
    assert not child.is_alive and queue.load_run().failure_count == 0
    assert poll_job_name(scheduler) == "adapt"
    queue.cancel_run()
    assert [poll_job_name(scheduler) for _ in range(2)] == [None, None]


@pytest.mark.parametrize("job", ["analyse", "second_look"])
def test_case_job_preempts_adaptation(scheduler, store, job):
    assert poll_job_name(scheduler) == "adapt"
    store.add_case(Case(todo=[job]))
    assert [poll_job_name(scheduler) for _ in range(2)] == [None, job]


def test_repeated_crashes_fail_the_run(scheduler, queue):
    for _ in range(MAX_JOB_FAILURES):
        assert poll_job_name(scheduler) == "adapt"
        scheduler.running_job.child.close()
        assert poll_job_name(scheduler) is None
    assert queue.load_run().status == "failed" and poll_job_name(scheduler) is None


def test_job_process_records_why_it_cannot_train(scheduler, queue):
    poll_job_name(scheduler)
    assert scheduler.running_job.child.process.wait() == 0
    run = queue.load_run()
    assert run.status == "failed" and ("PyTorch" in run.error or "needs 2 frames" in run.error)
