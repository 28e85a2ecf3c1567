"""`phacobox provision`: checks or applies a provisioning file."""

import argparse
from pathlib import Path

from phacobox.box import host
from phacobox.box.provisioning.apply import find_plan_errors, provision_unit
from phacobox.box.provisioning.schema import ProvisioningPlan, read_plan, read_plans
from phacobox.errors import InputError


def run(arguments: argparse.Namespace) -> None:
    file = arguments.file
    if arguments.check:
        return _check_file(file)
    identifiers = [arguments.serial] if arguments.serial else host.list_identifiers()
    plan, serial = read_plan(file, identifiers), next(iter(identifiers), "")
    system_root = host.STATE_DIRECTORY if host.IMAGE_DIRECTORY.is_dir() else None
    try:
        messages = provision_unit(plan, serial, arguments.data, system_root, again=arguments.again)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    print("\n".join(messages))
    if system_root:
        print("Restart the unit for its name, network and time settings to take effect.")
    return None


def _find_errors(plan: ProvisioningPlan) -> list[str]:
    errors = find_plan_errors(plan)
    if plan.account and (not plan.retention or plan.retention.rule == "unset"):
        errors.append("account: the first account needs a retention rule")
    return errors


def _check_file(file: Path) -> None:
    for serial, plan in read_plans(file, _find_errors).items():
        name = plan.get_host_name(serial) if serial or plan.name else "named by its serial number"
        print(f"{serial or 'Any unit'}: {name}, {plan.address or 'DHCP'}")
