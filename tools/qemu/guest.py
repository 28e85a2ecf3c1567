"""A QEMU guest with Secure Boot, a software TPM, a watchdog, USB ports and no route out."""

import json
import re
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

OVMF = Path("/usr/share/OVMF")
SERIAL, ADDRESS = "PB-0002", "10.0.2.20"
# QEMU itself answers at these two, and nothing else can be reached.
VLM_SERVER, OTHER_SERVER, PORT, EXPECTED_REPLY = "10.0.2.9", "10.0.2.10", 8000, "Linux"
VLM_PORT = 8443
STATE = "disk.img", "variables.fd", "tpm"
DISK_BYTES = 20 << 30
WITH_KVM = "-accel kvm -cpu host -smp 2"
EMULATED = "-accel tcg -cpu max,erms=off,la57=off"  # both features are slow to emulate
TIMEOUT_S = 1800  # emulation on a busy machine is very slow

Found = TypeVar("Found")


class ScenarioError(Exception):
    pass


def wait_until(
    description: str, condition: Callable[[], Found | None], interval_s: float = 5
) -> Found:
    deadline_s = time.monotonic() + TIMEOUT_S
    while not (found := condition()):
        if time.monotonic() > deadline_s:
            raise ScenarioError(f"timed out waiting for {description}")
        time.sleep(interval_s)
    return found


class Guest:
    """Its disk, firmware variables and TPM are files in `work`, and outlast a power cut."""

    def __init__(self, work: Path, kvm: bool) -> None:
        self._work, self.kvm = work, kvm
        self._processes: list[subprocess.Popen[bytes]] = []
        self._unread, self._lock = "", threading.Lock()
        self._drive_id = ""
        shutil.copy(Path(__file__).with_name("vlm_server.py"), work)  # QEMU starts it by name
        local = "127.0.0.1", 0
        with socket.create_server(local) as one, socket.create_server(local) as other:
            self.site_port, self.other_port = one.getsockname()[1], other.getsockname()[1]

    def reset_to_factory(self) -> None:
        """Erase the disk, the Secure Boot keys and the TPM."""
        self.cut_power()
        with (self._work / "disk.img").open("wb") as disk:
            disk.truncate(DISK_BYTES)
        shutil.copy(OVMF / "OVMF_VARS_4M.fd", self._work / "variables.fd")  # no keys: Setup Mode
        self.clear_tpm()

    def clear_tpm(self) -> None:
        shutil.rmtree(self._work / "tpm", ignore_errors=True)
        (self._work / "tpm").mkdir()

    def save_state(self, directory: Path) -> None:
        """Save the state that a power cut at this moment would leave."""
        if was_on := self.is_on:
            self.run("sync")
            self._send_qmp("stop")
        directory.mkdir()
        subprocess.run(["cp", "-r", *STATE, directory], cwd=self._work, check=True)
        if was_on:
            self._send_qmp("cont")

    def restore_state(self, directory: Path) -> None:
        self.cut_power()
        subprocess.run(["cp", "-r", *STATE, self._work], cwd=directory, check=True)

    @property
    def is_on(self) -> bool:
        return bool(self._processes) and self._processes[-1].poll() is None

    def power_on(self, drive: Path | None = None, *, boot_from_drive: bool = False) -> None:
        self.cut_power()
        self._start_process(
            "swtpm socket --tpm2 --tpmstate dir=tpm --ctrl type=unixio,path=tpm.sock"
        )
        wait_until("the TPM", (self._work / "tpm.sock").exists, 0.2)
        routes = [
            f"hostfwd=tcp:127.0.0.1:{self.site_port}-{ADDRESS}:443",
            f"hostfwd=tcp:127.0.0.1:{self.other_port}-{ADDRESS}:{PORT}",
            *(f"guestfwd=tcp:{each}:{PORT}-cmd:uname" for each in (VLM_SERVER, OTHER_SERVER)),
            f"guestfwd=tcp:{VLM_SERVER}:{VLM_PORT}-cmd:./vlm_server.py",
        ]
        self._start_process(f"""qemu-system-x86_64 -nodefaults -display none -S -m 4096
            -machine q35,smm=on {WITH_KVM if self.kvm else EMULATED}
            -global driver=cfi.pflash01,property=secure,value=on -smbios type=1,serial={SERIAL}
            -drive if=pflash,format=raw,readonly=on,file={OVMF}/OVMF_CODE_4M.secboot.fd
            -drive if=pflash,format=raw,file=variables.fd
            -drive if=none,id=disk,format=raw,file=disk.img
            -device virtio-blk-pci,drive=disk,bootindex=2
            -chardev socket,id=tpm,path=tpm.sock -tpmdev emulator,id=tpm,chardev=tpm
            -device tpm-crb,tpmdev=tpm -device i6300esb -device qemu-xhci -device virtio-rng-pci
            -netdev user,id=lan,restrict=on,{",".join(routes)}
            -device virtio-net-pci,netdev=lan,romfile=
            -serial unix:console.sock,server=on,wait=off
            -chardev file,id=log,path=journal.log,append=on -serial chardev:log
            -qmp unix:qmp.sock,server=on,wait=off""")
        self._console = wait_until("QEMU's console", lambda: self._connect("console.sock"), 0.2)
        self._monitor = wait_until("QEMU", lambda: self._connect("qmp.sock"), 0.2).makefile("rw")
        self._unread = self._drive_id = ""
        threading.Thread(target=self._read_console, args=[self._console], daemon=True).start()
        self._send_qmp("qmp_capabilities")
        if drive:
            self.attach_drive(drive, **({"bootindex": 1} if boot_from_drive else {}))
            self._send_qmp("system_reset")  # only then does the firmware learn the boot order
        self._send_qmp("cont")

    def cut_power(self) -> None:
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.wait()
        for file in self._work.glob("*.sock"):
            file.unlink()

    def attach_drive(self, image: Path, **options: Any) -> None:
        self.detach_drive()
        self._drive_id = name = f"drive-{secrets.token_hex(4)}"
        file = {"driver": "file", "filename": str(image), "locking": "off"}
        self._send_qmp("blockdev-add", driver="raw", file=file, **{"node-name": name})
        self._send_qmp("device_add", driver="usb-storage", id=name, drive=name, **options)

    def detach_drive(self) -> None:
        if self._drive_id:
            self._send_qmp("device_del", id=self._drive_id)
            self._drive_id = ""

    def type_line(self, line: str) -> None:
        self._console.sendall(line.encode() + b"\n")

    def expect(self, pattern: str) -> re.Match[str]:
        """Wait for `pattern` on the console, and consume the output up to its end."""

        def condition() -> re.Match[str] | None:
            is_on = self.is_on
            with self._lock:
                if found := re.search(pattern, self._unread, re.DOTALL):
                    self._unread = self._unread[found.end() :]
                elif not is_on:
                    raise ScenarioError(f"the guest powered off before it showed {pattern!r}")
                return found

        return wait_until(f"{pattern!r} on the console", condition, 0.3)

    def open_shell(self, recovery_key: str) -> None:
        self.type_line("s")
        self.expect("Recovery key: ")
        self.type_line(recovery_key)
        self.expect("phacobox# ")
        self.run("unset TMOUT; set +o emacs; export SYSTEMD_PAGER= SYSTEMD_COLORS=0 TERM=dumb")

    def close_shell(self) -> None:
        self.type_line("exit")
        self.expect("Press Enter")
        self.type_line("")
        self.expect("then Enter: ")

    def run(self, command: str) -> str:
        self.type_line(f"echo '<'output; {command}; echo output'>' $?")
        text, status = self.expect(r"<output\n(.*?)output> (\d+)\n").groups()
        if status != "0":
            raise ScenarioError(f"`{command}` ended with {status}: {text}")
        return text.strip()

    def _start_process(self, command: str) -> None:
        self._processes.append(subprocess.Popen(command.split(), cwd=self._work))

    def _connect(self, name: str) -> socket.socket | None:
        if not self.is_on:
            raise ScenarioError("QEMU did not start")
        client = socket.socket(socket.AF_UNIX)
        return None if client.connect_ex(str(self._work / name)) else client

    def _read_console(self, console: socket.socket) -> None:
        with suppress(OSError), console, (self._work / "console.log").open("ab", 0) as log:
            while chunk := console.recv(65536):
                log.write(chunk)
                with self._lock:
                    self._unread += chunk.decode(errors="replace").replace("\r", "")

    def _send_qmp(self, name: str, **arguments: Any) -> None:
        print(json.dumps({"execute": name, "arguments": arguments}), file=self._monitor, flush=True)
        for reply in map(json.loads, self._monitor):
            if "error" in reply:
                raise ScenarioError(f"QEMU refused {name}: {reply['error']['desc']}")
            if "return" in reply:
                return
