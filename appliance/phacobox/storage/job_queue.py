"""The durable job queue: job names, dependencies, priority and completion.

Each case.json stores its own pending jobs. `cases.job_handlers` implements them.
"""

from typing import Literal, get_args

from phacobox.storage.json_document import JsonDocument

# In execution order. The previous release cannot read a case.json that has any other name.
JobName = Literal[
    "gather", "report", "video", "erase", "strip", "analyse", "reanalyse", "second_look"
]
JOB_NAMES: tuple[JobName, ...] = get_args(JobName)
REPORT_JOBS: tuple[JobName, ...] = ("gather", "report")
VIDEO_JOBS: tuple[JobName, ...] = ("video", "erase", "strip")
ANALYSIS_JOBS: tuple[JobName, ...] = ("analyse", "reanalyse")
VERIFICATION_JOBS: tuple[JobName, ...] = ("second_look",)
INFERENCE_JOBS = ANALYSIS_JOBS + VERIFICATION_JOBS
JOB_DEPENDENCIES: dict[JobName, tuple[JobName, ...]] = {
    "video": ("gather",),
    "erase": ("gather", "video"),
    "analyse": ("gather", "video"),
    "reanalyse": ("gather", "video"),
    "second_look": ("gather", "video", *ANALYSIS_JOBS),
}
MAX_JOB_FAILURES = 3  # The job is then retried only after a restart.


class JobQueue(JsonDocument):
    """The jobs of one case."""

    todo: list[JobName] = []
    failures: dict[JobName, int] = {}

    @property
    def job_priority(self) -> int:
        """Lowest first: a case that has just ended, then others, then reanalysis."""
        return 0 if "gather" in self.todo else 2 if "reanalyse" in self.todo else 1

    def queue_jobs(self, *jobs: JobName) -> None:
        self.todo = [job for job in JOB_NAMES if job in self.todo or job in jobs]

    def complete_jobs(self, *jobs: JobName) -> None:
        self.todo = [job for job in self.todo if job not in jobs]
        self.failures = {job: count for job, count in self.failures.items() if job not in jobs}

    def has_failed(self, job: JobName) -> bool:
        return self.failures.get(job, 0) >= MAX_JOB_FAILURES

    def list_ready_jobs(self) -> list[JobName]:
        return [job for job in self.todo if not (self.has_failed(job) or self._is_blocked(job))]

    def _is_blocked(self, job: JobName) -> bool:
        pending = [other for other in JOB_DEPENDENCIES.get(job, ()) if other in self.todo]
        if job == "video":  # The video is saved even if the report cannot be generated.
            return not all(map(self.has_failed, pending))
        return bool(pending)
