"""Writes a plan as configuration files for systemd, nftables and OpenSSL."""

import re
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from phacobox.box.host import read_optional_text
from phacobox.box.provisioning.schema import ProvisioningPlan, read_limited
from phacobox.errors import InputError
from phacobox.util.files import write_file

ZONEINFO_DIRECTORY = Path("/usr/share/zoneinfo")
NETWORK_FILE = "systemd/network/50-wired.network.d/provisioned.conf"


def keep_network_settings(plan: ProvisioningPlan, root: Path) -> ProvisioningPlan:
    """Fill the omitted network keys from the current file, which holds all three."""
    text = read_optional_text(root / "etc" / NETWORK_FILE)
    current = {
        "address": "".join(re.findall("^Address=(.*)", text, re.MULTILINE)[:1]),
        "gateway": "".join(re.findall("^Gateway=(.*)", text, re.MULTILINE)[:1]),
        "dns": re.findall("^DNS=(.*)", text, re.MULTILINE),
    }
    omitted = {key: current[key] for key in current.keys() - plan.model_fields_set}
    parsed = ProvisioningPlan.model_validate(omitted)
    return plan.model_copy(update={key: getattr(parsed, key) for key in omitted})


def write_system_files(plan: ProvisioningPlan, serial: str, root: Path) -> str:
    """Update the files below `root` for the keys that `plan` sets, and return the host name."""
    plan, zone = keep_network_settings(plan, root), plan.time_zone
    host_name = read_optional_text(root / "etc/hostname")
    if "name" in plan.model_fields_set or not host_name:
        host_name = plan.get_host_name(serial)
    _replace_file(root / "etc/hostname", f"{host_name}\n".encode())
    _replace_file(root / "etc" / NETWORK_FILE, _format_network(plan))
    files: list[tuple[str, str, bytes | Path]] = [
        # A symlink, so that updates bring new rules and systemd can read the zone's name.
        ("time_zone", "localtime", (ZONEINFO_DIRECTORY / zone).resolve() if zone else b""),
        ("time_servers", "systemd/timesyncd.conf.d/provisioned.conf", _format_timesyncd(plan)),
        ("vlm_server", "systemd/system/phacobox.service.d/vlm.conf", _format_service(plan)),
        ("vlm_server", "nftables.d/vlm.nft", _format_firewall(plan)),
        ("vlm_authority", "ssl/certs/ca-certificates.crt", read_ca_certificates(plan)),
    ]
    for key, name, content in files:
        if key in plan.model_fields_set:
            _replace_file(root / "etc" / name, content)
    return host_name


def read_ca_certificates(plan: ProvisioningPlan) -> bytes:
    """Return only the certificates: the output is world-readable, and the input may hold a key."""
    if not (file := plan.vlm_authority):
        return b""
    try:
        found = x509.load_pem_x509_certificates(read_limited(file))
    except ValueError as error:
        raise InputError(f"vlm_authority: {file} holds no PEM (Base-64) certificate") from error
    return b"".join(each.public_bytes(Encoding.PEM) for each in found)


def _replace_file(file: Path, content: bytes | Path) -> None:
    """Empty `content` removes the file, and a path makes it a symlink."""
    if not content:
        file.unlink(missing_ok=True)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):  # atomic_write would fsync the target, which EROFS refuses.
        file.unlink(missing_ok=True)
        file.symlink_to(content)
    else:
        write_file(file, content)


def _format_network(plan: ProvisioningPlan) -> bytes:
    lines = [f"DNS={server}" for server in plan.dns]
    if plan.address:
        lines += ["DHCP=no", "LinkLocalAddressing=ipv6", f"Address={plan.address}"]
        lines += [f"Gateway={plan.gateway}"] if plan.gateway else []
    return _format_section("Network", lines)


def _format_timesyncd(plan: ProvisioningPlan) -> bytes:
    return _format_section("Time", [f"NTP={server}" for server in plan.time_servers])


def _format_service(plan: ProvisioningPlan) -> bytes:
    lines = ["PrivateNetwork=no", f"IPAddressAllow={plan.vlm_server}"]
    return _format_section("Service", lines if plan.vlm_server else [])


def _format_firewall(plan: ProvisioningPlan) -> bytes:
    if not (server := plan.vlm_server):
        return b""
    family = "ip" if server.version == 4 else "ip6"
    return f'meta skuid "phacobox" {family} daddr {server} meta l4proto tcp accept\n'.encode()


def _format_section(title: str, lines: list[str]) -> bytes:
    return "\n".join([f"[{title}]", *lines, ""]).encode() if lines else b""
