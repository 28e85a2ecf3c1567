"""Parses the provisioning file: shared settings, and per-unit tables that override them."""

import re
import unicodedata
import zoneinfo
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    IPvAnyAddress,
    IPvAnyInterface,
    ValidationError,
    field_validator,
)

from phacobox.box.host import normalise_identifier
from phacobox.config.base import ConfigSection, format_validation_errors, parse_toml
from phacobox.config.schema import RetentionSettings
from phacobox.errors import InputError
from phacobox.storage.person_names import clean_name

MAX_FILE_BYTES = 200_000  # Enough for over a thousand units.
HostName = Annotated[str, Field(pattern=r"^[A-Za-z0-9:][A-Za-z0-9.:-]{0,252}$")]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

EmptyIsNone = BeforeValidator(lambda value: None if value == "" else value)


class FirstAccount(ConfigSection):
    name: str = Field(min_length=1)
    role: Literal["engineer", "teacher"] = "engineer"
    password: str | None = Field(default=None, repr=False)  # None issues an invitation code.


class ProvisioningPlan(ConfigSection):
    """The settings of one unit. An omitted key keeps its value, and "" or [] clears it."""

    format: Literal[1] = 1
    name: str = ""
    address: Annotated[IPvAnyInterface | None, EmptyIsNone] = None  # None is DHCP.
    gateway: Annotated[IPvAnyAddress | None, EmptyIsNone] = None
    dns: Annotated[list[IPvAnyAddress], OneOrMore] = Field(default=[], max_length=8)
    time_servers: Annotated[list[HostName], OneOrMore] = Field(default=[], max_length=8)
    time_zone: Annotated[str | None, EmptyIsNone] = None
    # The only address that the service may connect to, and the CA of that server's certificate.
    vlm_server: Annotated[IPvAnyAddress | None, EmptyIsNone] = None
    vlm_authority: Annotated[Path | None, EmptyIsNone] = None
    certificate: Path | None = None
    key: Path | None = None  # None if the certificate's file contains it.
    account: FirstAccount | None = None
    retention: RetentionSettings | None = None  # Applies only to a unit that has no rule.

    @field_validator("address", "gateway", "vlm_server", "dns", mode="before")
    @classmethod
    def _require_address_text(cls, value: Any) -> Any:
        """Reject integers, which ipaddress accepts, and IPv6 zone IDs, which may be any text."""
        for each in value if isinstance(value, list) else [value]:
            if not (isinstance(each, str) and re.fullmatch("[0-9A-Fa-f.:/]*", each)):
                raise ValueError('must be an IP address in quotes, such as "10.0.0.1"')
        return value

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        try:
            return clean_name(name)
        except InputError as error:
            raise ValueError(str(error)) from error

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, zone: str | None) -> str | None:
        if zone and zone.lower() not in _list_time_zones():
            raise ValueError('must be a zone such as "Asia/Kolkata"')
        return zone and _list_time_zones()[zone.lower()]

    def find_network_errors(self) -> list[str]:
        if not self.address:
            return []
        network = self.address.network
        if network.num_addresses == 1:
            return [f'address needs its network\'s size, as in "{self.address.ip}/24"']
        if self.gateway and self.gateway not in network and not self.gateway.is_link_local:
            return [f"gateway {self.gateway} is outside the address's network, {network}"]
        return []

    def get_host_name(self, serial: str) -> str:
        letters = unicodedata.normalize("NFKD", self.name).encode("ascii", "ignore").decode()
        slug = re.sub("[^a-z0-9]+", "-", letters.lower())[:63].strip("-")
        default = f"phacobox-{normalise_identifier(serial)[-8:]}".strip("-")
        return slug if re.search("[a-z]", slug) else default


def read_plans(
    file: Path, find_more_errors: Callable[[ProvisioningPlan], list[str]] = lambda _: []
) -> dict[str, ProvisioningPlan]:
    """Return plans by serial number, or under "" if the file has no unit tables.

    The InputError lists every error of every unit, including those from `find_more_errors`.
    """
    if not (shared := _read_toml(file)):  # A failed copy must not count as provisioning.
        raise InputError(f"{file}: it has no settings")
    units = shared.pop("units", None) or {"": {}}
    if not (isinstance(units, dict) and all(isinstance(each, dict) for each in units.values())):
        raise InputError(f'{file}: each unit is a table, headed as in [units."SERIAL NUMBER"]')
    plans, serials_by_error = {}, defaultdict[str, list[str]](list)
    for serial, own in units.items():
        plans[serial], errors = _parse_plan(file.parent.resolve(), shared | own)
        for error in errors + find_more_errors(plans[serial]):
            serials_by_error[error].append(serial)
    messages = []
    for error, serials in serials_by_error.items():
        names = ", ".join(map(ascii, serials))
        messages.append(error if len(serials) == len(units) else f"unit {names}: {error}")
    if messages := messages + _find_duplicates(plans):
        raise InputError("\n".join(f"{file}: {message}" for message in messages))
    return plans


def read_plan(file: Path, identifiers: list[str]) -> ProvisioningPlan:
    plans = {normalise_identifier(serial): plan for serial, plan in read_plans(file).items()}
    for identifier in [*identifiers, ""]:
        if plan := plans.get(normalise_identifier(identifier)):
            return plan
    raise InputError(f"{file}: no entry is for this unit, which is {' or '.join(identifiers)}")


def read_limited(file: Path) -> bytes:
    with file.open("rb") as opened:
        content = opened.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{file}: larger than the limit of {MAX_FILE_BYTES // 1000} kB")
    return content


@cache
def _list_time_zones() -> dict[str, str]:
    return {each.lower(): each for each in zoneinfo.available_timezones() - {"localtime"}}


def _read_toml(file: Path) -> dict[str, Any]:
    content = read_limited(file)
    try:
        return parse_toml(content).unwrap()
    except InputError as error:
        raise InputError(f"{file}: {error}") from error


def _parse_plan(directory: Path, values: dict[str, Any]) -> tuple[ProvisioningPlan, list[str]]:
    """Return the plan without its invalid keys, so that the others can be checked, and errors."""
    errors = ["key needs a certificate"] if "key" in values and "certificate" not in values else []
    try:
        plan = ProvisioningPlan.model_validate(values)
    except ValidationError as error:
        errors += format_validation_errors(error)
        valid_keys = values.keys() - {entry["loc"][0] for entry in error.errors()}
        plan = ProvisioningPlan.model_validate({key: values[key] for key in valid_keys})
    files: dict[str, Path | None] = {}
    for setting in ("certificate", "key", "vlm_authority"):
        if name := getattr(plan, setting):
            path = (directory / str(name).replace("\\", "/").replace("\0", "")).resolve()
            files[setting] = path if path.is_relative_to(directory) and path.is_file() else None
            if not files[setting]:
                errors.append(f"{setting}: no file {str(name)!a} in its directory")
    return plan.model_copy(update=files), errors + plan.find_network_errors()


def _find_duplicates(plans: dict[str, ProvisioningPlan]) -> list[str]:
    errors, owners = [], dict[tuple[str, str], str]()
    for serial, plan in plans.items():
        claims = {"serial number": normalise_identifier(serial), "name": plan.get_host_name(serial)}
        for claim in (claims | ({"address": str(plan.address.ip)} if plan.address else {})).items():
            if (other := owners.setdefault(claim, serial)) != serial:
                errors.append(f"units {other!a} and {serial!a} have the same {claim[0]}")
    return errors
