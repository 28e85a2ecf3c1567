"""TOML parsing and validation shared by the configuration and the provisioning file."""

import tomlkit
from pydantic import BaseModel, ConfigDict, ValidationError
from tomlkit.exceptions import TOMLKitError

from phacobox.errors import InputError


class ConfigSection(BaseModel):
    """A TOML table. Unknown keys are errors, so that a misspelt key is not ignored."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse_toml(content: bytes) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(content.decode("utf-8-sig"))
    except (TOMLKitError, UnicodeError, RecursionError) as error:
        raise InputError(f"not valid TOML in UTF-8: {error}") from error


def format_validation_errors(error: ValidationError) -> list[str]:
    """Return "key: cause" for each error. Values are omitted because they may be secrets."""
    messages = []
    for entry in error.errors():
        is_unknown = entry["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "no such setting" if is_unknown else entry["msg"].removeprefix("Value error, ")
        key = ".".join(map(str, entry["loc"]))
        messages.append(f"{key}: {cause}" if key else cause)
    return messages
