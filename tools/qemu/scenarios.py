"""The scenarios, in order. Each starts from the disk state that the previous one left."""

import json
import re
import time

from tools.qemu.actions import DATA_DIRECTORY, GuestActions
from tools.qemu.artifacts import (
    BROKEN,
    FIRST,
    GOOD,
    PANICKING,
    PASSWORD,
    WITHOUT_AVX2,
    BuildArtifacts,
)
from tools.qemu.guest import (
    ADDRESS,
    OTHER_SERVER,
    PORT,
    VLM_PORT,
    VLM_SERVER,
    Guest,
    ScenarioError,
    wait_until,
)

STEPS = (
    "install_image",
    "provision_unit",
    "check_hardening",
    "run_doctor",
    "capture_case",
    "refuse_untrusted_update",
    "install_good_update",
    "provision_vlm_server",
    "roll_back_broken_update",
    "check_vlm",
    "check_vlm_firewall",
    "roll_back_unbootable_update",
    "trigger_watchdog",
    "back_up_cases",
    "reseal_disk_key",
    "decline_erase",
    "install_without_provisioning",
)
BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


class Scenarios:
    def __init__(self, guest: Guest, artifacts: BuildArtifacts) -> None:
        self._guest, self._artifacts = guest, artifacts
        self._actions = GuestActions(guest, artifacts)
        self._started_s = time.monotonic()

    def install_image(self) -> None:
        self._guest.reset_to_factory()
        self._request_erase()
        self._finish_installing()
        self._check("a blank machine enrols the Secure Boot keys, and installs from USB")

    def provision_unit(self) -> None:
        guest = self._guest
        guest.power_on(self._artifacts.get_provisioning_drive(recreate=True))
        guest.expect("Provisioned. The USB drive has the record")
        guest.detach_drive()
        guest.expect(rf"Address +https://{ADDRESS} +https://theatre-2.local\n.*Enter: ")
        self._check("the entry for this serial number sets the name and the address")
        self._actions.sign_in()
        self._check("the exported recovery key opens a shell, and the first account signs in")

    def check_hardening(self) -> None:
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        header = guest.run("cryptsetup luksDump /run/phacobox/data")
        sealed = re.search(r"tpm2-hash-pcrs: +7\+12.*tpm2-pubkey-pcrs: +11", header, re.DOTALL)
        self._check("the disk's key is sealed to PCRs 7, 11 and 12", sealed, header)
        guest.run("dmsetup status system | grep -q 'verity V' && ! touch /usr/new")
        self._check("the system is read-only, under dm-verity")
        guest.run("grep -qx active /sys/class/watchdog/watchdog0/state")
        guest.run("! cut -d: -f2 /etc/shadow | grep -v '^[*!]'")
        guest.run("test $(date +%Z) = IST && timedatectl show-timesync | grep -q 127.0.0.1")
        guest.run("timedatectl show -P Timezone | grep -x Asia/Kolkata")
        self._check("the watchdog is on, no password exists, and the time is as provisioned")
        guest.run(f"systemd-run systemd-socket-activate --listen {PORT} --inetd --accept uname")
        closed = not actions.can_root_reach(VLM_SERVER) and not actions.is_other_port_open()
        guest.run("nft flush ruleset")
        opened = actions.can_root_reach(VLM_SERVER) and actions.is_other_port_open()
        self._check("the firewall stops calls in and out that pass without it", closed and opened)
        self._check(
            "even without it, the service cannot call out",
            not actions.can_service_reach(VLM_SERVER),
        )
        guest.run("nft -f /etc/nftables.conf")
        self._check(guest.run("systemd-analyze security phacobox | grep -o 'Overall.*'"))

    def run_doctor(self) -> None:
        """Under emulation the model is too slow for the simulated case and the speed check."""
        self._actions.ensure_running(analysing=True)
        selected = ["service", "back-end", "disk", *["speed", "simulated-case"] * self._guest.kvm]
        command = f"phacobox doctor --out /tmp --json --only speed {' '.join(selected)} 2>/dev/null"
        without_avx2 = "" if self._guest.kvm else WITHOUT_AVX2
        checks = json.loads(self._guest.run(f"{without_avx2} {command} || test $? = 1"))["checks"]
        fit = all(checks[name]["verdict"] in ("pass", "warning") for name in selected)
        found = checks["back-end"]["found"], checks["speed"]["found"]
        self._check(f"doctor: {' '.join(found)}", fit, checks)

    def capture_case(self) -> None:
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        actions.attach_microscope()
        case = actions.start_case()
        self._run_console_doctor()
        actions.switch_camera(on=False)
        actions.wait_for_updater()
        guest.attach_drive(self._artifacts.update_drives[GOOD])
        actions.wait_for_notice("starts when no case is running")
        time.sleep(45)  # Longer than the updater's IDLE_PERIOD_S.
        self._check("no update starts during a case", actions.get_unit_state("rauc") == "inactive")
        guest.detach_drive()
        guest.run("v4l2-ctl --clear-edid")  # without one, vivid has no signal
        actions.switch_camera(on=True)
        claim = "vivid's HDMI input is captured, lost, given an EDID and found again, in one case"
        self._check(claim, actions.get_live_status().get("case") == case)
        actions.stop_case()
        actions.switch_camera(on=False)
        self._check(f"the case is listed, and its video plays: {actions.play_video(case)}")
        videos, kinds = actions.hash_videos(), actions.list_recording_kinds()
        all_kept = len(videos) == len(kinds) and kinds.count("case") == 1 and "footage" in kinds
        self._check("video outside the case is kept as footage", all_kept, (videos, kinds))

    def refuse_untrusted_update(self) -> None:
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        before = actions.hash_videos(), actions.list_kernel_images()
        actions.wait_for_updater()
        guest.attach_drive(self._artifacts.untrusted_drive)
        actions.wait_for_notice("was refused")
        guest.run("mount --mkdir /dev/sd? /run/drive")
        guest.run("rauc install /run/drive/*.raucb 2>&1 | grep 'signature verification failed'")
        guest.run("umount /run/drive")
        after = actions.hash_videos(), actions.list_kernel_images()
        self._check("an update signed with another key is refused", before == after, after)

    def install_good_update(self) -> None:
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        # vivid is not loaded at boot, and an update that loses a capture device is rolled back.
        guest.run("while test -d /sys/module/vivid; do rmmod vivid || sleep 1; done")
        before = actions.hash_videos()
        actions.begin_update(GOOD)
        guest.expect(f"Phacobox {GOOD}, serial.*?Address .*?Enter: ")
        actions.sign_in()
        wait_until("the health check", lambda: "phacobox-2-b.efi" in actions.list_kernel_images())
        running = guest.run("cat /usr/lib/phacobox/version /run/phacobox/slot").split()
        self._check(f"{FIRST} becomes {GOOD}, and is kept", running == [GOOD, "SLOT=b"], running)
        self._check("every video is unchanged", before == actions.hash_videos())

    def provision_vlm_server(self) -> None:
        """It takes effect at the next start."""
        self._actions.ensure_running()
        self._attach_provisioning_drive()
        self._actions.wait_for_updater()
        self._guest.run("mount --mkdir /dev/sd? /run/drive")
        self._guest.run("phacobox provision --again /run/drive/later.toml && umount /run/drive")

    def roll_back_broken_update(self) -> None:
        """The worst moment for both: a case begins while the update is being written."""
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        before = actions.hash_videos()
        actions.attach_microscope()
        actions.switch_camera(on=False)
        actions.begin_update(BROKEN)
        guest.run("systemctl kill --signal=STOP rauc")  # or it may end before the case begins
        actions.switch_camera(on=True)
        case = actions.start_case()
        actions.switch_camera(on=False)  # one emulated processor cannot record and write at once
        guest.run("systemctl kill --signal=CONT rauc")
        actions.wait_for_notice("is installed")
        actions.switch_camera(on=True)
        time.sleep(30)  # Longer than the idle period before a restart.
        now = actions.get_live_status()
        guest.cut_power()
        claim = f"a case holds the restart back, and the power is cut at {now.get('elapsed')}"
        self._check(claim, now.get("case") == case)
        guest.power_on(self._artifacts.update_drives[BROKEN])  # it stays in, as people leave it
        guest.expect(f"Phacobox {BROKEN}, serial")
        guest.expect(f"Update {BROKEN} failed and was rolled back to {GOOD}.*?Enter: ")
        actions.sign_in(analysing=False)
        actions.wait_for_updater()
        images = actions.list_kernel_images()
        rolled_back = images == ["phacobox-2-b.efi", "phacobox-3-a+0.efi"]
        self._check(f"{BROKEN} fails its health check, and {GOOD} is back", rolled_back, images)
        if actions.get_live_status().get("case") == case:
            actions.stop_case()
        self._check(f"after the power cut the case is there, and plays: {actions.play_video(case)}")
        self._check("the earlier videos are unchanged", before < actions.hash_videos(), before)

    def check_vlm(self) -> None:
        """The stub server gives one answer for every image, so it fails qualification."""
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        actions.approve_vlm_server(f"https://{VLM_SERVER}:{VLM_PORT}/v1")
        guest.run("/opt/phacobox/current/bin/python -m phacobox.box wait-for-no-case")
        guest.run("phacobox doctor --out /tmp --only models isolation")
        output = guest.run(f"phacobox models check --data {DATA_DIRECTORY} 2>&1 || test $? = 1")
        kept = guest.run(f"find {DATA_DIRECTORY}/site/checks -user phacobox -name '*.json'")
        condition = "FAILED on the colour test" in output and kept
        self._check(
            "the VLM server is checked over HTTPS, and the result is kept", condition, output
        )

    def check_vlm_firewall(self) -> None:
        actions = self._actions
        actions.ensure_running()
        self._check(
            "the service reaches the named VLM server", actions.can_service_reach(VLM_SERVER)
        )
        self._check("it reaches no other", not actions.can_service_reach(OTHER_SERVER))
        self._guest.run("nft flush ruleset")
        alone = actions.can_root_reach(OTHER_SERVER) and not actions.can_service_reach(OTHER_SERVER)
        self._check("nor does it with the firewall off", alone)

    def roll_back_unbootable_update(self) -> None:
        """No health check ever runs in it, so this is left to the boot loader."""
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        before = actions.hash_videos()
        actions.begin_update(PANICKING)
        guest.expect(f"Update {PANICKING} failed and was rolled back to {GOOD}.*?Enter: ")
        actions.sign_in(analysing=False)
        images = actions.list_kernel_images()
        gave_up = images == ["phacobox-2-b.efi", "phacobox-3-a+0-2.efi"]
        self._check(f"{PANICKING} panics twice, and {GOOD} is back", gave_up, images)
        self._check("every video is unchanged", before == actions.hash_videos())

    def trigger_watchdog(self) -> None:
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        before, boot = actions.hash_videos(), guest.run(BOOT_ID)
        guest.run("echo 1 >/sys/fs/cgroup/init.scope/cgroup.freeze")
        guest.expect("Address .*?Enter: ")
        actions.sign_in(analysing=False)
        restarted = guest.run(BOOT_ID) != boot and before == actions.hash_videos()
        self._check("with systemd frozen, the watchdog restarts the unit", restarted)

    def back_up_cases(self) -> None:
        """By the setup guide's commands."""
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        self._attach_provisioning_drive()
        actions.wait_for_updater()
        guest.run("mount --mkdir -o uid=phacobox /dev/sd? /run/disk")
        guest.type_line(
            f"phacobox store backup --data {DATA_DIRECTORY} /run/disk/backup; echo status $?"
        )
        for prompt in ("Passphrase: ", "Again: "):
            guest.expect(prompt)
            guest.type_line(PASSWORD)
        output, status = guest.expect(r"(.*?)status (\d+)").groups()
        held = guest.run("ls /run/disk/backup/cases && umount /run/disk").split()
        whole = status == "0" and held == guest.run(f"ls {DATA_DIRECTORY}/cases").split()
        self._check(f"a backup to the USB drive holds all {len(held)} recordings", whole, output)

    def reseal_disk_key(self) -> None:
        guest, actions = self._guest, self._actions
        actions.ensure_running()
        before = actions.hash_videos()
        guest.cut_power()
        guest.clear_tpm()
        guest.power_on()
        guest.expect("The TPM did not release.*Enter: ")
        guest.type_line("r")
        guest.expect("Recovery key: ")
        guest.type_line(actions.read_recovery_key())
        guest.expect("Address .*?Enter: ")
        guest.open_shell(actions.read_recovery_key())
        self._check(
            "another TPM opens nothing, until the recovery key", actions.hash_videos() == before
        )

    def decline_erase(self) -> None:
        guest = self._guest
        self._request_erase()
        guest.expect("This disk holds a unit's cases.*CASES: ")
        guest.type_line("")
        guest.expect("Nothing was changed")
        guest.cut_power()
        self._check("the setup drive asks again before it erases a unit's cases")

    def install_without_provisioning(self) -> None:
        guest = self._guest
        self._request_erase()
        guest.expect("CASES: ")
        guest.type_line("DESTROY ALL CASES")
        self._finish_installing()
        guest.power_on()
        guest.expect(r"Address +https://10\.0\.2\.\d+ .*?key to be saved.*?setup code.*?Enter: ")
        key = self._read_console_secret("k", r"with w:\n(\S+)")
        self._read_console_secret("c", r"Setup code +(\S+)")
        guest.type_line("w")
        guest.expect("from your note.*?: ")
        guest.type_line(key)
        guest.expect("will not show it again.*?go back")
        guest.type_line("")
        guest.expect("No capture device.*?Enter: ")
        guest.open_shell(key)
        is_new = key != self._actions.read_recovery_key() and not guest.run(
            f"ls {DATA_DIRECTORY}/cases"
        )
        self._check("with no file, capture waits until the new key is written down", is_new)

    def _read_console_secret(self, letter: str, pattern: str) -> str:
        self._guest.type_line(letter)
        secret = self._guest.expect(f"{pattern}.*?by Enter")[1]
        for prompt in ("go back", "Enter: "):
            self._guest.type_line("")
            self._guest.expect(prompt)
        return secret

    def _finish_installing(self) -> None:
        self._guest.expect("Done. Press Enter")
        self._guest.type_line("")
        wait_until("the guest to switch off", lambda: not self._guest.is_on, 1)

    def _request_erase(self) -> None:
        self._guest.power_on(self._artifacts.copy_setup_drive(), boot_from_drive=True)
        self._guest.expect("This is the setup USB drive.*Enter: ")
        self._guest.type_line("i")
        self._guest.expect("Type ERASE")
        self._guest.type_line("ERASE vda")

    def _attach_provisioning_drive(self) -> None:
        self._guest.attach_drive(self._artifacts.get_provisioning_drive())
        wait_until(
            "the USB drive", lambda: self._guest.run("lsblk -no FSTYPE /dev/sd? 2>&- || true")
        )

    def _run_console_doctor(self) -> None:
        """During a case, when doctor leaves the heavy checks out."""
        guest = self._guest
        self._attach_provisioning_drive()
        guest.close_shell()
        guest.type_line("d")
        guest.expect("The USB drive can be removed.*go back")
        guest.type_line("")
        guest.expect("Enter: ")
        guest.open_shell(self._actions.read_recovery_key())
        record = self._artifacts.read_unit_file("acceptance-*.txt")
        verdicts = re.findall(r"^(pass|warning|FAIL|not run) +(\S+)", record, re.MULTILINE)
        passed = {name for verdict, name in verdicts if verdict == "pass"}
        condition = {"encryption", "certificate", "isolation"} <= passed and "Live, vivid" in record
        self._check("doctor, from the console, puts its record on the USB drive", condition, record)

    def _check(self, claim: str, condition: object = True, evidence: object = "") -> None:
        if not condition:
            raise ScenarioError(f"check failed: {claim}\n{evidence}")
        print(f"{time.monotonic() - self._started_s:6.0f} s  ok  {claim}", flush=True)
