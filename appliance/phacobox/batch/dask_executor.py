"""Runs tasks on a Dask cluster. Its workers read the archive, and send the results back."""

import ipaddress
import ssl
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from phacobox import __version__
from phacobox.batch.task import BatchTask, TaskOutcome
from phacobox.batch.worker_process import AnalysisProcess
from phacobox.errors import InputError
from phacobox.vision.segmenter import compute_model_name

CONNECT_TIMEOUT_S = 30
_thread_state = threading.local()


@dataclass(frozen=True)
class TlsFiles:
    ca_file: Path
    certificate: Path
    key: Path | None  # None if the certificate file contains it.


@dataclass(frozen=True)
class WorkerRequirements:
    """What a worker must have to compute the same results as the client."""

    version: str
    model: str
    archive: Path


def validate_scheduler_address(address: str, use_tls: bool) -> str:
    address = address if "://" in address else f"{'tls' if use_tls else 'tcp'}://{address}"
    try:
        parts = urlsplit(address)
        is_valid = parts.port and parts.scheme in ("tcp", "tls") and "@" not in address
    except ValueError:
        is_valid = False
    if not is_valid or address != f"{parts.scheme}://{parts.netloc}" or not parts.hostname:
        raise InputError(f"{address}: not a scheduler's address, such as tls://host:8786")
    if not is_secure_address(address):
        raise InputError(f"{address}: results hold patient data: use tls:// beyond loopback")
    if (parts.scheme == "tls") != use_tls:
        raise InputError(f"{address}: tls://, and only tls://, needs --tls-ca-file and --tls-cert")
    return address


def is_secure_address(address: str) -> bool:
    """TLS or loopback. Host names are not resolved, because the answer can change."""
    parts = urlsplit(address)
    with suppress(ValueError):
        if ipaddress.ip_address(parts.hostname or "").is_loopback:
            return True
    return parts.scheme == "tls" or parts.hostname == "localhost"


def require_secure_workers(addresses: Iterable[str]) -> None:
    for address in addresses:
        if not is_secure_address(address):
            raise InputError(f"the worker at {address} is beyond loopback and does not use TLS")


class DaskExecutor:
    """Connects on construction. The caller closes `client`."""

    def __init__(self, address: str, tls_files: TlsFiles | None) -> None:
        address = validate_scheduler_address(address, tls_files is not None)
        try:
            from distributed import Client, Security
        except ImportError:
            raise InputError("--scheduler needs Dask: pip install 'phacobox[cluster]'") from None
        security = None
        try:
            if tls_files:
                for file in filter(None, vars(tls_files).values()):
                    file.open("rb").close()  # OpenSSL's error would not name the missing file.
                security = Security(
                    require_encryption=True,
                    tls_ca_file=str(tls_files.ca_file),
                    tls_client_cert=str(tls_files.certificate),
                    tls_client_key=tls_files.key and str(tls_files.key),
                )
            self.client = Client(
                address, security=security, timeout=CONNECT_TIMEOUT_S, set_as_default=False
            )
        except ssl.SSLError as error:
            raise InputError(f"{address}: the certificate files cannot be used: {error}") from error
        except (OSError, RuntimeError) as error:
            raise InputError(f"{address}: cannot reach a scheduler there: {error}") from error

    def run_tasks(
        self, tasks: Sequence[BatchTask], requirements: WorkerRequirements
    ) -> Generator[TaskOutcome, None, None]:
        """Yield each outcome once. Dask reassigns the task of a lost worker."""
        from distributed import KilledWorker, as_completed

        require_secure_workers(self.client.nthreads())
        futures = self.client.map(
            _run_on_worker, tasks, requirements=requirements, key="phacobox", pure=False
        )
        names = {x.key: task.recording.name for x, task in zip(futures, tasks, strict=True)}
        for future in as_completed(futures, loop=self.client.loop):
            try:
                outcome = future.result()
            except KilledWorker:
                outcome = TaskOutcome(names[future.key], error="each worker that tried it was lost")
            except InputError:
                raise
            except Exception as error:  # Any exception that another machine raised.
                cause = f"the cluster failed ({type(error).__name__}: {error})"
                advice = "if all its machines are up and have Phacobox, run this again to resume"
                raise InputError(f"{cause}; {advice}") from error
            future.release()
            yield outcome


def _run_on_worker(task: BatchTask, requirements: WorkerRequirements) -> TaskOutcome:
    from distributed import get_worker

    worker = get_worker()
    require_secure_workers([worker.address])
    try:
        _check_requirements(task, requirements)
    except InputError as error:  # Stop the run: this worker would fail every recording.
        raise InputError(f"the worker at {worker.address} cannot be used: {error}") from None
    if not hasattr(_thread_state, "process"):
        _thread_state.process = AnalysisProcess(Path(worker.local_directory))
    process: AnalysisProcess = _thread_state.process
    return process.run_task(task)


def _check_requirements(task: BatchTask, requirements: WorkerRequirements) -> None:
    if __version__ != requirements.version:
        raise InputError(f"it has Phacobox {__version__}, the client {requirements.version}")
    if compute_model_name(task.options.model) != requirements.model:
        raise InputError("its model is not the one on this machine")
    if not requirements.archive.is_dir() or not any(requirements.archive.iterdir()):
        raise InputError(f"it does not have the archive at {requirements.archive}")
