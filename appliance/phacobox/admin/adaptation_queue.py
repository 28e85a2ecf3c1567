"""The unit's one request to adapt its segmentation model, and the outcome."""

import importlib.util
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import Field

from phacobox.errors import InputError
from phacobox.storage.job_queue import MAX_JOB_FAILURES
from phacobox.storage.json_document import JsonDocument
from phacobox.storage.store import Store
from phacobox.util.files import lock_directory
from phacobox.util.ids import generate_id

TRAIN_EXTRA_MODULES = ("onnx", "safetensors", "timm", "torch")


class AdaptationRun(JsonDocument):
    """The cases are fixed at the start, so that new ones do not restart the training."""

    id: str = Field(default_factory=generate_id)
    status: Literal["idle", "queued", "offered", "rejected", "failed"] = "idle"
    corrected_case_ids: list[str] = []
    uncorrected_case_ids: list[str] = []
    held_out_surgeries: list[str] = []  # Case ids, and the `surgery` of imported frames.
    failure_count: int = 0
    error: str = ""
    model_title: str = ""
    measures: list[tuple[str, float, float]] = []  # Name, old value and new value.


class AdaptationQueue:
    """Its directory is not backed up, and holds weights but no frame."""

    def __init__(self, store: Store) -> None:
        self._file = store.data_directory / "adaptation" / "run.json"
        self.work_directory = self._file.with_name("work")

    def load_run(self) -> AdaptationRun:
        with suppress(InputError, FileNotFoundError):
            return AdaptationRun.load(self._file)
        return AdaptationRun()

    def is_queued(self) -> bool:
        return self.load_run().status == "queued"

    @contextmanager
    def edit_run(self) -> Iterator[AdaptationRun]:
        """Lock and yield the run, then save it. Only a queued run keeps its work directory."""
        self._file.parent.mkdir(exist_ok=True)
        with lock_directory(self._file.parent):
            run = self.load_run()
            yield run
            if run.status != "queued":
                shutil.rmtree(self.work_directory, ignore_errors=True)
            run.save(self._file)

    def queue_run(self, run: AdaptationRun) -> None:
        self._file.parent.mkdir(exist_ok=True)
        with lock_directory(self._file.parent):
            if self.is_queued():
                raise InputError("an adaptation is already queued")
            run.model_copy(update={"status": "queued"}).save(self._file)

    def cancel_run(self) -> None:
        with self.edit_run() as run:
            if run.status == "queued":
                run.status = "idle"

    def record_failure(self) -> None:
        with suppress(OSError), self.edit_run() as run:
            run.failure_count += 1
            if run.status == "queued" and run.failure_count >= MAX_JOB_FAILURES:
                run.status, run.error = "failed", "training crashed; the unit’s log has the details"


def has_train_extra() -> bool:
    return all(map(importlib.util.find_spec, TRAIN_EXTRA_MODULES))
