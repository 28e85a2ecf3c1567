"""The console's status text. Anyone in the theatre can read it, so it has no private data."""

import socket

from phacobox.box import health_probes, host, updates
from phacobox.box.host import read_optional_text
from phacobox.util.privileges import run_as_owner

UNSAVED_KEY_NOTICE = "The disk's recovery key has not been saved. Nobody else has it."


def print_address() -> None:
    """For the installer, which root runs."""
    print("\n".join([*_build_address_lines(), *list_access_codes()]))


def list_access_codes() -> list[str]:
    """Return the setup code, and the provisioning record if no USB drive holds it."""
    with run_as_owner(host.DATA_DIRECTORY):
        code = read_optional_text(host.DATA_DIRECTORY / "private/setup-code")
    record = read_optional_text(host.STATE_DIRECTORY / host.RECORD_FILE)
    return list(filter(None, [code and f"Setup code    {code}", record]))


def read_data_problem() -> tuple[str, str]:
    """Return the code and message that data-partition wrote if it could not open the partition."""
    code, _, message = read_optional_text(host.RUNTIME_DIRECTORY / "data-problem").partition(" ")
    return code, message


def build_status_lines() -> list[str]:
    lines = [f"Phacobox {host.get_version()}, serial number {host.get_serial_number()}", ""]
    if message := read_data_problem()[1]:
        return [*lines, message]
    if status := health_probes.get_service_status(host.DATA_DIRECTORY):
        lines += [*_build_address_lines(), f"State         {status.summary}", ""]
        lines += map(str, status.problems)
    else:
        lines.append("The service is starting.")
    provisioning_notice = read_optional_text(host.PROVISIONING_NOTICE_FILE)
    lines += filter(None, [provisioning_notice, updates.get_notice()])
    # Provisioning runs first, and may move the key to a USB drive instead.
    is_key_unsaved = (host.STATE_DIRECTORY / host.RECOVERY_KEY_FILE).exists()
    if is_key_unsaved and (provisioning_notice or status):
        lines += ["", UNSAVED_KEY_NOTICE]
    return lines


def _build_address_lines() -> list[str]:
    address, port = health_probes.get_site_address()
    names = [*host.list_ip_addresses(), f"{socket.gethostname()}.local"]
    urls = [f"https://{name}{'' if port == 443 else f':{port}'}" for name in names]
    lines = [f"Address       {'  '.join(urls)}"]
    if response := health_probes.request_health(address, port):
        lines.append(f"Certificate   {response.fingerprint[:48]}")
        lines.append(f"(SHA-256)     {response.fingerprint[48:]}")
    return lines
