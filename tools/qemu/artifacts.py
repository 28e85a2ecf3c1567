"""Builds the image, four update bundles, and USB drive images."""

import subprocess
from pathlib import Path

from tools.qemu.guest import ADDRESS, SERIAL, VLM_SERVER

FIRMWARE = Path(__file__).resolve().parents[2] / "firmware"
FIRST, GOOD, BROKEN, PANICKING = "1.0", "1.1", "1.2", "1.3"
TEACHER, PASSWORD = "Teacher", "only for this virtual unit"

PROVISIONING = f"""
time_servers = ["127.0.0.1"]
time_zone = "Asia/Calcutta"  # the old name, which browsers still report
retention = {{ rule = "by_space" }}
account = {{ name = "{TEACHER}", role = "teacher", password = "{PASSWORD}" }}
[units.PB-0001]
name = "Theatre 1"
[units.{SERIAL}]
name = "Theatre 2"
address = "{ADDRESS}/24"
certificate = "site.crt"
key = "site.key"
"""
WITHOUT_AVX2 = "NPY_DISABLE_CPU_FEATURES=X86_V3"  # NumPy's argsort crashes QEMU 7.2's emulation
# Under emulation everything takes tens of times longer.
LONG_TIMEOUTS = {
    "system.conf": "[Manager]\nDefaultTimeoutStartSec=1h\n"
    f"DefaultEnvironment=PHACOBOX_PATIENCE=20 {WITHOUT_AVX2}",
    "system/systemd-.service": "[Service]\nWatchdogSec=1h",
    "system/phacobox.service": "[Service]\nWatchdogSec=1h\nTimeoutStartSec=1h",
    "system/phacobox-health.service": "[Service]\nEnvironment=HEALTH_TIMEOUT_S=3600",
}
CRASHING = {"system/phacobox.service": "[Service]\nExecStart=\nExecStart=/bin/false"}
PANIC = "rdinit=/absent"
FAST_EMULATION = (
    "mitigations=off norandmaps init_on_alloc=0 systemd.mask=phacobox-console@tty1.service"
)
LOG_TO_SECOND_PORT = "console=ttyS1,115200 systemd.journald.forward_to_console=1"


class BuildArtifacts:
    """Each artifact is built once, and cached in `work`."""

    def __init__(self, work: Path, cache: Path, options: list[str], emulated: bool) -> None:
        self._work, self._cache, self._options, self._emulated = work, cache, options, emulated
        self.certificate, self._key = work / "site.crt", work / "site.key"
        if not (work / "keys").exists():
            _run_command(FIRMWARE / "make-keys", work / "keys")
        self._image = self._build_image(FIRST, ".img")
        self.update_drives = {
            version: self._create_drive(f"update-{version}", self._build_image(version, ".raucb"))
            for version in (GOOD, BROKEN, PANICKING)
        }
        self.untrusted_drive = self._create_drive("untrusted", self._build_untrusted_bundle())
        if not self.certificate.exists():
            request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=theatre-2 -days 90"
            names = "-addext", f"subjectAltName=IP:127.0.0.1,IP:{VLM_SERVER}"
            _run_command(*request.split(), *names, "-keyout", self._key, "-out", self.certificate)

    def copy_setup_drive(self) -> Path:
        """Return a copy of the image, because booting writes to it."""
        drive = self._work / "setup-drive.img"
        _run_command("cp", "--sparse=always", self._image, drive)
        return drive

    def get_provisioning_drive(self, *, recreate: bool = False) -> Path:
        """Return the engineer's drive, to which the unit writes its records."""
        if recreate:
            (self._work / "own-drive.img").unlink(missing_ok=True)
        first, later = self._work / "phacobox.toml", self._work / "later.toml"
        first.write_text(PROVISIONING)
        later.write_text(f'vlm_server = "{VLM_SERVER}"\nvlm_authority = "site.crt"\n')
        return self._create_drive("own", first, later, self._key, self.certificate)

    def read_unit_file(self, pattern: str) -> str:
        files = f"::phacobox-units/pb0002/{pattern}"
        return subprocess.check_output(
            ["mtype", "-i", self.get_provisioning_drive(), files], text=True
        )

    def _build_image(self, version: str, suffix: str) -> Path:
        file = self._work / f"phacobox-{version}{suffix}"
        if not file.exists():
            print(f"Building {version}", flush=True)
            options: list[str | Path] = [*self._options, "--version", version]
            options += ["--keys", self._work / "keys"]
            kernel = (
                LOG_TO_SECOND_PORT,
                FAST_EMULATION * self._emulated,
                PANIC * (version == PANICKING),
            )
            options += ["--kernel-options", " ".join(kernel)]
            options += self._create_overlay("timeouts", LONG_TIMEOUTS) if self._emulated else []
            options += self._create_overlay("crashing", CRASHING) if version == BROKEN else []
            _run_command(FIRMWARE / "build", *options, "--cache", self._cache, "--out", self._work)
        return file

    def _build_untrusted_bundle(self) -> Path:
        """Re-sign the good update with another fleet's signature."""
        bundle, keys = self._work / "untrusted.raucb", self._work / "other-keys"
        if not keys.exists():
            _run_command(FIRMWARE / "make-keys", keys)
        if not bundle.exists():
            signer = f"--cert={keys.name}/update.crt", f"--key={keys.name}/update.key"
            names = self._build_image(GOOD, ".raucb").name, bundle.name
            container = FIRMWARE / "enter", self._cache / "tools", f"{self._work}:/mnt/work", "--"
            resign = "env --chdir=/mnt/work rauc resign --no-verify"
            _run_command(*container, *resign.split(), *signer, *names)
        return bundle

    def _create_drive(self, name: str, *files: Path) -> Path:
        drive, temporary_path = self._work / f"{name}-drive.img", self._work / "new-drive.img"
        if not drive.exists():
            temporary_path.unlink(missing_ok=True)
            _run_command("mkfs.vfat", "-F32", "-s64", "-C", temporary_path, str(4 << 20))
            _run_command("mcopy", "-i", temporary_path, *files, "::")
            temporary_path.rename(drive)
        return drive

    def _create_overlay(self, name: str, settings: dict[str, str]) -> list[str | Path]:
        for unit, lines in settings.items():
            file = self._work / name / f"etc/systemd/{unit}.d/{name}.conf"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{lines}\n")
        return ["--overlay", self._work / name]


def _run_command(*command: str | Path) -> None:
    process = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed:\n{process.stdout}")
