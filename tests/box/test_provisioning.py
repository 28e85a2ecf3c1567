import grp
import json
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phacobox.admin import certificates
from phacobox.admin.accounts import AccountStore
from phacobox.box import host
from phacobox.box.first_boot import DONE_FILE, provision_from_drives
from phacobox.box.provisioning.apply import provision_unit
from phacobox.box.provisioning.schema import ProvisioningPlan, read_plan
from phacobox.box.provisioning.system_files import NETWORK_FILE, write_system_files
from phacobox.config.loader import load_config
from phacobox.constants import UNSAVED_KEY_FILE
from phacobox.errors import InputError
from phacobox.storage.store import Store
from phacobox.util import privileges

FLEET = """
time_servers = "ntp.hospital.example"
time_zone = "asia/kolkata"
gateway = "10.0.0.1"
dns = ["10.0.0.2", "10.0.0.3"]
retention = { rule = "by_space" }
[account]
name = "Biomed"
[units.AB-001]
name = "Theatre 1"
address = "10.0.0.21/24"
vlm_server = "10.0.0.9"
[units."02:00:00:AA:BB:02"]
name = "Théâtre 2"
time_servers = ["10.0.0.4"]
"""
KEY = "-".join(["cbdefghi"] * 8)


@pytest.fixture
def drive(tmp_path):
    (tmp_path / "drive").mkdir()
    (tmp_path / "drive/phacobox.toml").write_text(FLEET, encoding="utf-8")
    return tmp_path / "drive"


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / host.RECOVERY_KEY_FILE).write_text(KEY + "\n")
    return tmp_path / "state"


def make_certificate(directory, name):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=unit"
    files = "-keyout", directory / f"{name}.key", "-out", directory / f"{name}.crt"
    subprocess.run([*request.split(), *files], check=True, capture_output=True)


def test_first_boot_applies_the_plan_and_exports_the_recovery_key(drive, state, tmp_path):
    (unsaved_key_file := Store(tmp_path / "data").data_directory / UNSAVED_KEY_FILE).touch()
    notice = provision_from_drives([drive], ["ab001"], tmp_path / "data", state)
    assert not unsaved_key_file.exists()
    etc = state / "etc"
    assert notice.startswith("Provisioned")
    assert (etc / "hostname").read_text() == "theatre-1\n"
    assert (etc / "localtime").read_bytes().endswith(b"IST-5:30\n")
    assert str((etc / "localtime").readlink()) == "/usr/share/zoneinfo/Asia/Kolkata"
    network = (etc / "systemd/network/50-wired.network.d/provisioned.conf").read_text().split()
    assert {"DHCP=no", "Address=10.0.0.21/24", "Gateway=10.0.0.1", "DNS=10.0.0.3"} <= {*network}
    assert "NTP=ntp.hospital.example" in next(etc.glob("systemd/timesyncd*/*")).read_text()
    assert "IPAddressAllow=10.0.0.9\n" in next(etc.glob("systemd/system/*/vlm.conf")).read_text()
    assert "ip daddr 10.0.0.9 " in (etc / "nftables.d/vlm.nft").read_text()
    assert load_config(tmp_path / "data").config.site.name == "Theatre 1"
    record = next(drive.glob("phacobox-units/*/receipt-*.txt")).read_text()
    assert KEY in record and AccountStore(Store(tmp_path / "data")).get_setup_code() in record
    assert not (state / host.RECOVERY_KEY_FILE).exists()
    assert (state / DONE_FILE).exists()
    code = re.search(r"days: (\S+)", record)[1]
    account = AccountStore(Store(tmp_path / "data")).accept_invitation(
        code, "a few unrelated words"
    )
    assert (account.name, account.role) == ("Biomed", "engineer")


def test_an_entry_is_found_by_hardware_address_and_overrides_the_shared(drive):
    plan = read_plan(drive / "phacobox.toml", ["OTHER", "02:00:00:aa:bb:02"])
    assert (plan.get_host_name(""), plan.time_servers, plan.address) == (
        "theatre-2",
        ["10.0.0.4"],
        None,
    )


def test_without_a_file_the_unit_is_named_by_its_serial_and_keeps_the_key(state, tmp_path):
    provision_from_drives([], ["ABC-123"], tmp_path / "data", state)
    assert (state / "etc/hostname").read_text() == "phacobox-abc123\n"
    assert (state / DONE_FILE).exists()
    assert (state / host.RECOVERY_KEY_FILE).exists()


def test_an_unlisted_unit_changes_nothing_and_may_try_again(drive, state, tmp_path):
    notice = provision_from_drives([drive], ["ZZ-9"], tmp_path / "data", state)
    assert "Not provisioned: phacobox.toml: no entry is for this unit, which is ZZ-9" in notice
    assert [file.name for file in state.iterdir()] == [host.RECOVERY_KEY_FILE]
    assert not (tmp_path / "data").exists()


def test_unit_with_an_account_is_not_provisioned(drive, state, tmp_path):
    with AccountStore(Store(tmp_path / "data")).edit_accounts() as account_list:
        account_list.add_account("Teacher", "teacher")
    assert "has an account already" in provision_from_drives(
        [drive], ["AB-001"], tmp_path / "data", state
    )
    assert (state / DONE_FILE).exists()
    assert not (drive / "phacobox-units").exists()


def test_recovery_key_is_kept_if_the_drive_is_unwritable(drive, state, tmp_path):
    (drive / "phacobox-units").touch()
    notice = provision_from_drives([drive], ["AB-001"], tmp_path / "data", state)
    invitation = re.search(r"days: (\S+)", (state / host.RECORD_FILE).read_text())[1]
    assert "cannot be written" in notice and invitation not in notice
    assert (state / host.RECOVERY_KEY_FILE).exists()


def test_a_file_from_notepad_gives_the_same_plan(drive, state, tmp_path):
    clean = read_plan(drive / "phacobox.toml", ["AB-001"])
    saved = (drive / "phacobox.toml").rename(drive / "phacobox.toml.txt")
    saved.write_bytes(FLEET.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_plan(saved, ["AB-001"]) == clean
    assert provision_from_drives([drive], ["AB-001"], tmp_path / "data", state).startswith(
        "Provisioned"
    )


def test_first_account_requires_a_retention_rule(run_cli, tmp_path):
    file, data = tmp_path / "phacobox.toml", tmp_path / "data"
    file.write_text('account = { name = "First" }\n')
    for options in (["--check"], ["--data", data]):
        status, _, error = run_cli("provision", file, *options)
        assert status == 2 and "retention rule" in error
    file.write_text(file.read_text() + 'retention = { rule = "by_age", video_days = 90 }')
    assert run_cli("provision", file, "--data", data)[0] == 0
    assert load_config(data).config.retention.video_days == 90


def test_a_unit_in_use_gets_no_account_from_a_file(run_cli, tmp_path):
    file, data = tmp_path / "phacobox.toml", tmp_path / "data"
    make_certificate(tmp_path, "site")
    text = 'certificate = "site.crt"\nkey = "site.key"\ndns = "10.0.0.2"\nname = "{0}"\n'
    text += 'retention = {{ rule = "keep_all" }}\n'
    text += 'account = {{ name = "{0}", password = "a few unrelated words" }}'
    file.write_text(text.format("First"))
    status, out, _ = run_cli("provision", file, "--data", data)
    assert status == 0
    assert "Not applied, since the host has its own settings: dns" in out
    assert certificates.describe_certificate(Store(data)).subject == "CN=unit"
    assert AccountStore(Store(data)).authenticate_password("First", "a few unrelated words")

    file.write_text(text.format("Second"))
    status, _, err = run_cli("provision", file, "--data", data)
    assert (status, "use --again" in err) == (2, True)
    assert run_cli("provision", file, "--data", data, "--again")[0] == 0
    assert load_config(data).config.site.name == "Second"
    assert [each.name for each in AccountStore(Store(data)).load_accounts().accounts] == ["First"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("adress = '10.0.0.1/24'", "adress: no such setting"),
        ("address = '10.0.0.5'", "needs its network's size"),
        ("address = '10.0.0.5/24'\ngateway = '10.9.0.1'", "outside the address's network"),
        ("dns = [10]", "must be an IP address in quotes"),
        ('vlm_server = "fe80::1%a\\nb"', "must be an IP address in quotes"),
        ("vlm_server = '10.0.0.0/8'", "vlm_server"),
        ('time_servers = ["a\\nFallbackNTP=b"]', "time_servers.0"),
        ('time_servers = ["a\\n"]', "time_servers.0"),
        ("time_zone = '../../etc/passwd'", "must be a zone"),
        ("certificate = '../outside.crt'", "in its directory"),
        ("certificate = 'one.crt'\nkey = 'two.key'", "its own private key"),
        ("vlm_authority = 'one.key'", "holds no PEM"),
        ("vlm_authority = '../outside.crt'", "in its directory"),
        ("key = 'one.key'", "key needs a certificate"),
        ("account = {name = 'A', password = 'secret'}", "a password has from"),
        ("account = {name = 'A', password = ['secret']}", "account.password"),
        ("account = {name = ' '}", "needs a name"),
        ("name = 'Same'\n[units.A]\n[units.B]", "have the same name"),
        ("address = '10.0.0.5/24'\n[units.A]\n[units.B]", "have the same address"),
        ("[units.A-1]\n[units.a1]", "have the same serial number"),
        ("units = ['A']", "each unit is a table"),
        ("format = 2", "format"),
        ("", "it has no settings"),
        ("name = Theatre", "not valid TOML"),
        pytest.param("name = 'x'".encode("utf-16"), "in UTF-8", id="utf-16"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("#" * 300_000, "larger than the limit", id="large"),
    ],
)
@pytest.mark.parametrize("options", [["--check"], ["--serial", "A"]])
def test_a_bad_file_is_named_and_changes_nothing(run_cli, drive, content, cause, options):
    file, data = drive / "phacobox.toml", drive.parent / "data"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    (drive.parent / "outside.crt").touch()
    for name in re.findall(r"'(one|two)\.", str(content)):
        make_certificate(drive, name)
    status, _, err = run_cli("provision", file, "--data", data, *options)
    assert status == 2
    assert str(file) in err
    assert cause in err
    assert "secret" not in err
    assert not data.exists()


def test_vlm_authority_is_trusted_without_its_key_until_cleared(drive, state):
    make_certificate(drive, "ca")
    pem = (drive / "ca.crt").read_text()
    (drive / "both.pem").write_text(
        f"Bag Attributes\n{(drive / 'ca.key').read_text()}{pem}", newline="\r\n"
    )
    (drive / "phacobox.toml").write_text('vlm_authority = "both.pem"')
    write_system_files(read_plan(drive / "phacobox.toml", ["A"]), "A", state)
    trusted = state / "etc/ssl/certs/ca-certificates.crt"
    assert trusted.read_text() == pem
    assert len(ssl.create_default_context(cafile=trusted).get_ca_certs()) == 1
    write_system_files(ProvisioningPlan(vlm_authority=""), "A", state)
    assert not trusted.exists()


def test_provisioning_again_changes_only_the_keys_that_are_set(drive, state, tmp_path):
    def provision_and_read_files(plan):
        provision_unit(plan, "AB-001", tmp_path / "data", state, again=True)
        files = filter(Path.is_file, (state / "etc").rglob("*"))
        return {str(file.relative_to(state)): file.read_bytes() for file in files}

    first = provision_and_read_files(read_plan(drive / "phacobox.toml", ["AB-001"]))
    make_certificate(drive, "site")
    certificate_only = ProvisioningPlan(certificate=drive / "site.crt", key=drive / "site.key")
    assert provision_and_read_files(certificate_only) == first
    with pytest.raises(InputError, match="is outside the address"):
        provision_and_read_files(ProvisioningPlan(address="10.9.0.5/24"))
    network = provision_and_read_files(ProvisioningPlan(dns="10.0.0.8"))[f"etc/{NETWORK_FILE}"]
    assert {b"Address=10.0.0.21/24", b"Gateway=10.0.0.1", b"DNS=10.0.0.8"} <= {*network.split()}
    assert b"10.0.0.2\n" not in network
    cleared = ProvisioningPlan(address="", dns=[], time_servers=[], time_zone="", vlm_server="")
    assert provision_and_read_files(cleared) == {"etc/hostname": b"theatre-1\n"}


def test_check_lists_every_error_of_every_unit(run_cli, drive):
    (file := drive / "phacobox.toml").write_text(
        """time_zone = "Mars"
        [units.A]
        adress = "10.0.0.5/24"
        name = "Same"
        account = { name = "First", password = "secret" }
        [units.B]
        name = "Same"
        address = "10.0.0.6"
        certificate = "absent.crt"
        """
    )
    status, _, error = run_cli("provision", file, "--check")
    expected = ["toml: time_zone: must", "'A': adress", "'A': account: a password", "retention"]
    expected += ["'B': address needs", "'B': certificate: no file", "have the same name"]
    assert status == 2 and [error.count(text) for text in expected] == [1] * 7, error


@given(st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=40), st.text(max_size=20))
def test_any_name_gives_a_valid_host_name(name, serial):
    host_name = ProvisioningPlan.model_construct(name=name).get_host_name(serial)
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", host_name)


def test_placeholder_serial_numbers_are_ignored(tmp_path):
    files = {
        "class/dmi/id/product_serial": "Default string\n",
        "class/dmi/id/board_serial": "To be filled by O.E.M.\n",
        "firmware/devicetree/base/serial-number": "1421\0",
        "class/net/eth0/address": "02:00:00:00:00:01\n",
        "class/net/eth0/device": "",
        "class/net/docker0/address": "02:00:00:00:00:02\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host.list_identifiers(tmp_path) == ["1421", "02:00:00:00:00:01"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")
def test_root_acts_with_the_service_user_and_groups(tmp_path):
    os.chown(tmp_path, 900, 901)
    video_group, root_groups = grp.getgrnam("video").gr_gid, os.getgroups()
    with pytest.raises(InputError), privileges.run_as_owner(tmp_path):
        assert (os.geteuid(), os.getegid()) == (900, 901) and video_group in os.getgroups()
        raise InputError
    assert (os.geteuid(), os.getgroups()) == (0, root_groups)
    code = "import os, pathlib, sys, phacobox.util.privileges as p; "
    code += "p.switch_to_owner(pathlib.Path(sys.argv[1])); print(os.getuid(), *os.getgroups())"
    uid, *groups = subprocess.check_output([sys.executable, "-c", code, tmp_path]).split()
    assert int(uid) == 900 and video_group in map(int, groups)


def test_service_groups_match_the_unit_file_and_the_wrapper():
    deploy = Path(__file__).parents[2] / "deploy"
    groups = privileges.SERVICE_GROUPS
    assert f"Groups={' '.join(groups)}\n" in (deploy / "system/phacobox.service").read_text()
    assert f"--groups {','.join(groups)} " in (deploy / "bin/phacobox").read_text()


def test_the_console_shows_the_addresses_that_a_browser_can_open(monkeypatch):
    addresses = [
        ("inet", "127.0.0.1", "host"),
        ("inet6", "::1", "host"),
        ("inet6", "fe80::1", "link"),
    ]
    addresses += [("inet6", "fd00::21", "global"), ("inet", "169.254.7.1", "link")]
    listed = [dict(zip(("family", "local", "scope"), each, strict=True)) for each in addresses]
    monkeypatch.setattr(host, "read_command_output", lambda *_: json.dumps([{"addr_info": listed}]))
    assert host.list_ip_addresses() == ["169.254.7.1", "[fd00::21]"]
