"""Actions on the guest, through its console, its web interface and its vivid capture device."""

import io
import json
import re
import socket
from contextlib import suppress

import av

from tools.qemu.artifacts import PASSWORD, TEACHER, BuildArtifacts
from tools.qemu.guest import EXPECTED_REPLY, PORT, Guest, ScenarioError, wait_until
from tools.qemu.web_client import GuestWebClient

VIVID = "modprobe vivid n_devs=1 node_types=0x1 num_inputs=1 input_types=0x3"
COLOUR_SQUARES, MOVING_RIGHT, NO_SIGNAL, CHOSEN_TIMINGS = 4, 5, 1, 4  # vivid's menus
CONNECT_TIMEOUT_S = 15
DATA_DIRECTORY = "/var/lib/phacobox"


class GuestActions:
    def __init__(self, guest: Guest, artifacts: BuildArtifacts) -> None:
        self._guest, self._artifacts = guest, artifacts

    def read_recovery_key(self) -> str:
        record = self._artifacts.read_unit_file("receipt-*.txt")
        return record.partition("Recovery key: ")[2].split()[0]

    def ensure_running(self, *, analysing: bool = False) -> None:
        if not self._guest.is_on:
            self._guest.power_on()
            self._guest.expect("Address .*?Enter: ")
            self.sign_in(analysing=analysing)

    def sign_in(self, *, analysing: bool = True) -> None:
        self._guest.open_shell(self.read_recovery_key())
        if not (analysing or self._guest.kvm):
            self._hide_model()  # It takes minutes to load under emulation.
        self._guest.run("systemctl start phacobox")  # Returns once the service is ready.
        self._equalise_priorities()
        self._client = GuestWebClient(self._guest.site_port, self._artifacts.certificate)
        wait_until("a healthy service", lambda: self._client.get_if_available("/health"))
        self._client.sign_in(TEACHER, PASSWORD)
        if b"Sign out" not in self._client.get("/cases"):
            raise ScenarioError("signing in did not lead to the cases")

    def can_root_reach(self, server: str, prefix: str = "") -> bool:
        call = f"timeout {CONNECT_TIMEOUT_S} bash -c 'head -n1 </dev/tcp/{server}/{PORT}'"
        return EXPECTED_REPLY in self._guest.run(f"({prefix} {call}) || true")

    def can_service_reach(self, server: str) -> bool:
        """Connect from the service's cgroup and network namespace, as its user."""
        join = "echo $BASHPID >/sys/fs/cgroup/system.slice/phacobox.service/cgroup.procs"
        enter = "nsenter -n -t $(systemctl show -P MainPID phacobox) setpriv --reuid phacobox"
        self._guest.run(f"({join} && {enter} true)")  # Otherwise a failure proves nothing.
        return self.can_root_reach(server, f"{join} && {enter}")

    def approve_vlm_server(self, url: str) -> None:
        page = self._client.post("/settings/models/server", address=url).decode()
        request = re.findall(r'name="request" value="([^"]+)"', page)[0]
        self._client.post("/settings/models/server/approve", request=request)

    def is_other_port_open(self) -> bool:
        address = "127.0.0.1", self._guest.other_port
        with suppress(OSError), socket.create_connection(address, CONNECT_TIMEOUT_S) as line:
            return EXPECTED_REPLY.encode() in line.recv(100)
        return False

    def get_live_status(self) -> dict[str, str]:
        status: dict[str, str] = json.loads(self._client.get("/live/status"))
        return status

    def attach_microscope(self) -> None:
        if not self._guest.kvm:
            self._disable_analysis()
        pattern = f"test_pattern={COLOUR_SQUARES},horizontal_movement={MOVING_RIGHT}"
        self._guest.run(f"{VIVID} && udevadm wait /dev/video0 && v4l2-ctl -c {pattern}")
        self.switch_camera(on=True)

    def switch_camera(self, *, on: bool) -> None:
        mode, title = (CHOSEN_TIMINGS, "Live") if on else (NO_SIGNAL, "No signal")
        self._guest.run(f"v4l2-ctl -c dv_timings_signal_mode={mode}")
        wait_until(f"the signal {title}", lambda: self.get_live_status()["signal"] == title)

    def start_case(self) -> str:
        """Start a manual case, and return its URL path after 5 s."""
        self._client.post("/live/command", command="start")
        wait_until("a running case", lambda: self.get_live_status().get("elapsed", "") > "0:05")
        return self.get_live_status()["case"]

    def stop_case(self) -> None:
        self._client.post(
            "/live/command", command="stop", case_id=self.get_live_status()["case_id"]
        )

    def play_video(self, case: str) -> str:
        """Download and decode the case's video, and return a summary."""
        video = wait_until(
            "the case's video", lambda: self._client.get_if_available(f"{case}/video"), 10
        )
        with av.open(io.BytesIO(video), "r") as container:
            seen = [(f.time, hash(f.to_ndarray().tobytes())) for f in container.decode(video=0)]
        moves = len({digest for _, digest in seen}) > 1
        listed = case.encode() in self._client.get("/cases")
        if not (moves and listed and b"<video" in self._client.get(case)):
            raise ScenarioError(f"{case} is not listed, or has no moving video")
        return f"{len(seen)} frames over {seen[-1][0]:.0f} s"

    def hash_videos(self) -> set[str]:
        """Return the checksums of all videos, once the segment buffer is empty."""
        wait_until(
            "an empty segment buffer",
            lambda: not self._guest.run(f"find {DATA_DIRECTORY}/tape -name '*.ts'"),
        )
        return {*self._guest.run(f"sha256sum {DATA_DIRECTORY}/cases/*/*.mp4").splitlines()}

    def list_recording_kinds(self) -> list[str]:
        found = self._guest.run(
            f'cat {DATA_DIRECTORY}/cases/*/case.json | grep -o \'"kind": *"[a-z]*\''
        )
        return sorted(line.rpartition('"')[2] for line in found.splitlines())

    def list_kernel_images(self) -> list[str]:
        return self._guest.run("ls /efi/EFI/Linux").split()

    def wait_for_notice(self, words: str) -> None:
        notice = "cat /run/phacobox/update-notice || true"
        wait_until(f"the notice {words!r}", lambda: words in self._guest.run(notice))

    def get_unit_state(self, service: str) -> str:
        return self._guest.run(f"systemctl is-active {service} || true")

    def wait_for_updater(self) -> None:
        wait_until(
            "the updater to exit", lambda: self.get_unit_state("phacobox-update") == "inactive"
        )

    def begin_update(self, version: str) -> None:
        self.wait_for_updater()
        self._guest.attach_drive(self._artifacts.update_drives[version])
        self.wait_for_notice(f"Installing update {version}")
        wait_until("RAUC", lambda: self.get_unit_state("rauc") == "active", 1)

    def _hide_model(self) -> None:
        weights = "/opt/phacobox/current/lib/*/site-packages/phacobox_models/weights"
        model = f"{weights}/model.int8.onnx"
        self._guest.run(f"test -c {model} || mount --bind /dev/null {model}")

    def _disable_analysis(self) -> None:
        """The model is too slow under emulation. Without it, manual cases still work."""

        def is_disabled() -> bool:
            return "model" in str(self.get_live_status()["problems"]).lower()

        if not is_disabled():
            self._hide_model()
            self._guest.run("kill -9 $(grep -lx phaco-live /proc/[0-9]*/comm | cut -d/ -f3)")
            wait_until("the model error", is_disabled)

    def _equalise_priorities(self) -> None:
        """An emulated processor is never idle, so low-priority work would starve."""
        threads = "$(</sys/fs/cgroup/system.slice/phacobox.service/cgroup.threads)"
        self._guest.run(f"renice --priority 19 -p {threads} >/dev/null || true")
