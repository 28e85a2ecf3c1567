"""Applies a provisioning plan. All validation happens before the first change."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from phacobox.admin import accounts, certificates
from phacobox.admin.audit_log import AuditLog
from phacobox.box.provisioning.schema import FirstAccount, ProvisioningPlan, read_limited
from phacobox.box.provisioning.system_files import (
    keep_network_settings,
    read_ca_certificates,
    write_system_files,
)
from phacobox.cases.retention import validate_first_rule
from phacobox.config.loader import load_config, save_config
from phacobox.errors import InputError
from phacobox.storage.store import Store
from phacobox.util.privileges import run_as_owner

SYSTEM_SETTINGS = (
    "address", "gateway", "dns", "time_servers", "time_zone", "vlm_server", "vlm_authority",
)  # fmt: skip


class AlreadyProvisionedError(InputError):
    pass


def provision_unit(
    plan: ProvisioningPlan,
    serial: str,
    data_directory: Path,
    system_root: Path | None,
    *,
    again: bool = False,
) -> list[str]:
    """Return a sentence for each change. `system_root` holds the image's etc/; None skips it."""
    if system_root:
        plan = keep_network_settings(plan, system_root)
    if errors := find_plan_errors(plan) + plan.find_network_errors():
        raise InputError("; ".join(errors))
    pem = _read_certificate_pem(plan)
    with run_as_owner(data_directory):
        store = Store(data_directory)
        in_use = bool(accounts.AccountStore(store).load_accounts().accounts)
    if in_use and not again:
        raise AlreadyProvisionedError(f"{data_directory}: the unit has accounts; use --again")
    with run_as_owner(data_directory):
        has_rule = load_config(data_directory).config.retention.rule != "unset"
        if not has_rule and (plan.retention or (plan.account and not in_use)):
            validate_first_rule(store, plan.retention)
    messages = [f"Name: {plan.name}"] if plan.name else []
    if system_root:
        host_name = write_system_files(plan, serial, system_root)
        messages.append(f"Address: {plan.address or 'from DHCP'}, https://{host_name}.local")
    elif ignored := [name for name in SYSTEM_SETTINGS if getattr(plan, name)]:
        messages.append(f"Not applied, since the host has its own settings: {', '.join(ignored)}.")
    with run_as_owner(data_directory):
        if plan.name:
            save_config(data_directory, {"site": {"name": plan.name}})
        if plan.retention and not has_rule:
            save_config(data_directory, {"retention": plan.retention.model_dump()})
            messages.append(f"Retention: {plan.retention.rule}")
        if pem:
            certificates.install_certificate(store, pem)
            messages.append("The certificate is installed. Take its key off the USB drive.")
        AuditLog(store).record_event("The provisioning file", "set the unit up")
        # Last, because a unit with an account is not provisioned a second time.
        if plan.account and not in_use:
            messages.append(_add_account(accounts.AccountStore(store), plan.account))
    return messages


def find_plan_errors(plan: ProvisioningPlan) -> list[str]:
    """Check what the schema cannot: the account's name and password, and the PEM files."""
    errors = []

    @contextmanager
    def collect_error(prefix: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            errors.append(f"{prefix}{error}")

    with collect_error():
        read_ca_certificates(plan)
    if account := plan.account:
        with collect_error("account: "):
            accounts.AccountList().add_account(account.name, account.role)
        if account.password is not None:
            with collect_error("account: "):
                accounts.validate_password(account.password)
    with collect_error(f"{plan.certificate}: "):
        if pem := _read_certificate_pem(plan):
            _validate_certificate(pem)
    return errors


@cache  # Many units often share one certificate.
def _validate_certificate(pem: bytes) -> None:
    with tempfile.TemporaryDirectory() as directory:
        certificates.install_certificate(Store(Path(directory)), pem)


def _read_certificate_pem(plan: ProvisioningPlan) -> bytes:
    if not plan.certificate:
        return b""
    return read_limited(plan.certificate) + b"\n" + (read_limited(plan.key) if plan.key else b"")


def _add_account(store: accounts.AccountStore, first: FirstAccount) -> str:
    with store.edit_accounts() as account_list:
        account = account_list.add_account(first.name, first.role)
        message = f"Account: {account.name}, {first.role}"
        if first.password is not None:
            account.password = accounts.hash_password(first.password)
            return f"{message}. Take its password off the USB drive."
        code = store.create_invitation(account)
    return f"{message}. Its invitation works once, for {accounts.INVITATION_DAYS} days: {code}"
