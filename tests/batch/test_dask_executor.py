"""A real scheduler and real worker processes, all on loopback."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta, timezone

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from phacobox.batch.dask_executor import (
    DaskExecutor,
    TlsFiles,
    require_secure_workers,
    validate_scheduler_address,
)
from phacobox.errors import InputError

# Dask serves HTTP even without its dashboard, by default on every interface.
ON_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def write_self_signed_certificate(file):
    """Write a certificate that is its own CA, and its key, to one file."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    name = x509.Name.from_rfc4514_string(f"CN={file.stem}")
    valid = now - timedelta(days=1), now + timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid)
    for extension in (
        x509.BasicConstraints(True, None),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
    ):
        builder = builder.add_extension(
            extension, critical=isinstance(extension, x509.BasicConstraints)
        )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    file.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return file


@contextmanager
def run_dask(*arguments):
    with subprocess.Popen(
        [sys.executable, "-m", "dask", *map(str, arguments), *ON_LOOPBACK]
    ) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def test_every_video_has_one_result_although_a_worker_is_killed(
    archive, run_cli, tmp_path, wait_until, monkeypatch
):
    names = [archive.add_clip(f"{number}.mp4", number % 2).name for number in range(6)]
    (archive.root / "bad.mp4").write_text("no video")
    pem = write_self_signed_certificate(tmp_path / "hospital.pem")
    scheduler_file = tmp_path / "scheduler.json"
    tls = "--tls-ca-file", pem, "--tls-cert", pem
    with ExitStack() as stack:
        options = "--protocol=tls", "--port=0", "--scheduler-file", scheduler_file, *tls
        scheduler = stack.enter_context(run_dask("scheduler", *options))
        text = wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text())
        address = json.loads(text)["address"]
        options = "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path / "workers", *tls
        workers = {
            name: stack.enter_context(run_dask("worker", address, "--name", name, *options))
            for name in ("victim", "survivor")
        }
        client = stack.enter_context(DaskExecutor(address, TlsFiles(pem, pem, None)).client)
        client.wait_for_workers(2, timeout=240)
        for process in (scheduler, *workers.values()):
            assert {one.laddr.ip for one in process.net_connections()} == {"127.0.0.1"}

        def kill_one_mid_run():
            victim = next(
                at for at, x in client.scheduler_info()["workers"].items() if x["name"] == "victim"
            )
            wait_until(
                lambda: (
                    ended.is_set() or (archive.read_result_mtimes() and client.processing()[victim])
                )
            )
            workers["victim"].suspend()
            running_tasks, finished = client.processing()[victim], len(archive.read_result_mtimes())
            workers["victim"].kill()
            return running_tasks, finished

        ended = threading.Event()
        killing = stack.enter_context(ThreadPoolExecutor(1)).submit(kill_one_mid_run)
        stack.callback(ended.set)
        status, out, _ = run_cli(*archive.build_command("--scheduler", address, *tls))

        ended.set()
        running_tasks, finished = killing.result()
        assert running_tasks and finished < len(names) and len(client.nthreads()) == 1
        assert status == 1 and "Done: 6. Failed: 1." in out
        assert archive.read_statuses() == dict.fromkeys(names, "done") | {"bad.mp4": "failed"}
        assert sorted(archive.read_result_mtimes()) == names
        results = [(archive.out / name / "result.json").read_text() for name in names]
        assert len(set(results[::2])) == len(set(results[1::2])) == 1 and results[0] != results[1]
        assert json.loads(results[0])["frames_analysed"] == 20

        archive.add_clip("new.mp4")
        other = write_self_signed_certificate(tmp_path / "other.pem")
        status, _, err = run_cli(
            *archive.build_command(
                "--scheduler", address, "--tls-ca-file", other, "--tls-cert", other
            )
        )
        assert status == 2 and "cannot reach a scheduler" in err
        monkeypatch.setattr("phacobox.cli.batch.__version__", "0.0")
        status, _, err = run_cli(*archive.build_command("--scheduler", address, *tls))
        assert status == 2 and "cannot be used: it has Phacobox" in err
        assert archive.read_statuses()["new.mp4"] == "waiting"


# These only read the address: nothing is looked up or connected to.
@pytest.mark.parametrize(
    "host", ["cluster.invalid", "192.0.2.1", "0.0.0.0", "[2001:db8::1]", "127.0.0.1.invalid"]
)
def test_tls_is_required_beyond_loopback(host):
    for address in (f"{host}:8786", f"tcp://{host}:8786"):
        with pytest.raises(InputError, match="beyond loopback"):
            validate_scheduler_address(address, use_tls=False)
    with pytest.raises(InputError, match="beyond loopback"):
        require_secure_workers(["tcp://127.0.0.1:1", f"tcp://{host}:1"])
    with pytest.raises(InputError, match="needs --tls-ca-file"):
        validate_scheduler_address(f"tls://{host}:8786", use_tls=False)
    assert validate_scheduler_address(f"{host}:8786", use_tls=True) == f"tls://{host}:8786"


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_loopback_needs_no_tls(host):
    assert validate_scheduler_address(f"{host}:8786", use_tls=False) == f"tcp://{host}:8786"


@pytest.mark.parametrize(
    "address",
    ["localhost", "ws://localhost:1", "tcp://a@localhost:1", "tcp://localhost:1/x", ":1", "[:1"],
)
def test_malformed_addresses_are_rejected(address):
    with pytest.raises(InputError, match="not a scheduler's address"):
        validate_scheduler_address(address, use_tls=False)
