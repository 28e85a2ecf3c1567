"""An analysed case, built once and copied into each test's store, and write fault injection."""

import errno
import os
import resource
import shutil
import warnings
from contextlib import contextmanager
from functools import cache
from itertools import count

import pyrage
import pytest
from tools.soak.videos import SimulatedPatient, write_scenes

from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.schema import Config
from phacobox.errors import InputError
from phacobox.storage.store import Store

PASSPHRASE = "correct horse battery"
INTERRUPTED_STATUS = 9


@cache
def build_analysed_store(directory):
    directory.mkdir()
    video = write_scenes(directory / "case.mp4", [SimulatedPatient(1, 12)])
    store = Store(directory / "data")
    case_id = import_recording(store, [video])
    run_jobs(store, case_id)
    return store.data_directory, case_id, video


@pytest.fixture(name="analysed")
def analysed_fixture(tmp_path, tmp_path_factory):
    """A store, the id of its 12 s case, and the video that it was imported from."""
    data, case_id, video = build_analysed_store(tmp_path_factory.getbasetemp() / "analysed")
    return Store(shutil.copytree(data, tmp_path / "data")), case_id, video


@cache
def generate_wrapped_key():
    secret = f"{pyrage.x25519.Identity.generate()}\n".encode()
    return secret, pyrage.passphrase.encrypt(secret, PASSPHRASE)


@pytest.fixture(name="cached_scrypt")
def cached_scrypt_fixture(monkeypatch):
    """Wrapping a key takes a second by design, so one real result is reused."""
    (secret, wrapped), decrypt = generate_wrapped_key(), pyrage.passphrase.decrypt
    monkeypatch.setattr(pyrage.passphrase, "encrypt", lambda *_: wrapped)
    monkeypatch.setattr(
        pyrage.passphrase,
        "decrypt",
        lambda *given: secret if given == (wrapped, PASSPHRASE) else decrypt(*given),
    )


def run_jobs(store, *case_ids):
    for case_id in case_ids:
        JobRunner(store, Config()).run_pending_jobs(case_id)
    return [store.get_case_directory(case_id) for case_id in case_ids]


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file())
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


@contextmanager
def limit_file_size(max_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def interrupt_each_write(root, operation, fault):
    """Yield after each run of `operation` on a fresh copy of `root`, in a child process.

    Run N is killed, or gets an I/O error, at its Nth fsync, rename or link.
    """
    original = shutil.copytree(root, root.with_name(f"{root.name}-original"))
    for write_index in count():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # fork() in a threaded process
            pid = os.fork()
        if not pid:
            _run_with_fault(operation, fault, write_index)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, INTERRUPTED_STATUS)
        if not status:
            assert write_index, "the operation wrote nothing"
            return
        yield write_index
        shutil.rmtree(root)
        shutil.copytree(original, root)


def _run_with_fault(operation, fault, write_index):
    counter, status = count(), 1

    def wrap(function):
        def call(*arguments, **keywords):
            if next(counter) != write_index:
                return function(*arguments, **keywords)
            if fault == "kill":
                os._exit(INTERRUPTED_STATUS)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        return call

    os.fsync = lambda descriptor: None  # Durability is not under test, and costs time.
    for name in ("fsync", "rename", "replace", "link"):
        setattr(os, name, wrap(getattr(os, name)))
    try:
        operation()
        status = INTERRUPTED_STATUS if next(counter) > write_index else 0
    except (OSError, InputError):
        status = INTERRUPTED_STATUS if next(counter) > write_index else 1
    finally:
        os._exit(status)
