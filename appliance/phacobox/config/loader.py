"""Loads and saves phacobox.toml. An invalid file puts the unit in safe mode and never stops it."""

import shutil
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from phacobox.config.base import format_validation_errors, parse_toml
from phacobox.config.privacy import PrivacySettings
from phacobox.config.schema import Config
from phacobox.errors import InputError
from phacobox.util.files import lock_file, write_file

CONFIG_FILE, LOCK_FILE = "phacobox.toml", "config.lock"
SNAPSHOT_FILE = "private/config-snapshot.json"
WHOLE_FILE = ""  # The key of an error that is not in one table.
MAX_CONFIG_BYTES = 100_000

Tables = dict[str, Any]
ConfigChanges = Mapping[str, Mapping[str, Any]]


class LoadedConfig(NamedTuple):
    config: Config  # Invalid tables have their defaults, except as ConfigSnapshot provides.
    error: str = ""  # Not empty in safe mode.


class ConfigSnapshot(BaseModel):
    """The last effective values of the settings whose defaults could record or expose a patient."""

    device: str | None = None
    privacy: PrivacySettings = PrivacySettings()


def load_config(data_directory: Path) -> LoadedConfig:
    """Never raises. Parsing is cached, so this can be called for each request."""
    tables, errors = _read_tables(data_directory)
    snapshot, config = _read_snapshot(data_directory), _validate_tables(tables, errors)
    capture, privacy = config.capture, config.privacy
    if _is_device_unknown(tables, errors):
        capture = capture.model_copy(update={"device": _choose_device(tables, snapshot)})
    if errors.keys() & {WHOLE_FILE, "privacy"}:
        privacy = snapshot.privacy
    else:  # A region removed by hand stays blanked in the cases recorded so far.
        privacy = privacy.keep_removed_regions(snapshot.privacy.blank_regions)
    segmentation = config.segmentation
    if segmentation.model:
        model = data_directory.resolve() / segmentation.model
        segmentation = segmentation.model_copy(update={"model": model})
    changes = {"capture": capture, "privacy": privacy, "segmentation": segmentation}
    message = f"{CONFIG_FILE}: {'; '.join(errors.values())}" if errors else ""
    return LoadedConfig(config.model_copy(update=changes), message)


def get_last_device(data_directory: Path) -> str:
    """Return the device that was last in effect, or "none" if the service has never run."""
    return _read_snapshot(data_directory).device or "none"


def update_snapshot(data_directory: Path) -> None:
    """Record hand edits in the snapshot, and write removed regions to `former_regions`."""
    tables, errors = _read_tables(data_directory)
    config = load_config(data_directory).config
    is_valid = not errors.keys() & {WHOLE_FILE, "privacy"}
    if is_valid and config.privacy != _validate_tables(tables, errors).privacy:
        save_config(data_directory, {})
    elif _read_snapshot(data_directory) != _take_snapshot(config):
        with lock_file(data_directory / LOCK_FILE):
            _write_snapshot(data_directory, load_config(data_directory).config)


def save_config(data_directory: Path, changes: ConfigChanges, *, reset: bool = False) -> Config:
    """Apply `changes`, such as {"retention": {"rule": "by_age"}}; None restores a key's default.

    Comments are preserved, and an invalid value raises InputError. In safe mode, a table in
    `changes` that stays invalid restarts from its defaults; `reset` does that to all invalid
    tables. The device and the regions are kept, and the old file is copied to phacobox.toml.bad.
    """
    file = data_directory / CONFIG_FILE
    with lock_file(data_directory / LOCK_FILE):
        previous, load_error = load_config(data_directory)
        document = tomlkit.parse("format = 1\n")
        try:
            document = _parse_document(file.read_bytes()) if file.exists() else document
        except InputError as error:
            if not reset:
                raise InputError(f"{load_error}. Correct or reset the file first") from error
        still_invalid = _find_table_errors(_apply_changes(document, changes).unwrap())
        for table in _find_table_errors(document.unwrap()).keys() & still_invalid:
            if reset or table in changes:
                del document[table]
        document = _apply_changes(_preserve_settings(document, previous), changes)
        errors = _find_table_errors(document.unwrap())
        if messages := [text for table, text in errors.items() if table in changes]:
            raise InputError("; ".join(messages))
        if len(document.as_string().encode()) > MAX_CONFIG_BYTES:
            raise InputError(f"{CONFIG_FILE} would exceed {MAX_CONFIG_BYTES // 1000} kB")
        if load_error:
            shutil.copy(file, file.with_name(f"{CONFIG_FILE}.bad"))
        write_file(file, document.as_string(), 0o600)  # It may hold vlm_api_key.
        config = load_config(data_directory).config
        if "privacy" not in errors:  # The file is authoritative, so a region can be forgotten.
            privacy = _validate_tables(document.unwrap(), errors).privacy
            config = config.model_copy(update={"privacy": privacy})
        _write_snapshot(data_directory, config)
    return config


def _read_tables(data_directory: Path) -> tuple[Tables, dict[str, str]]:
    """Return the file's tables, and the errors by table name or under WHOLE_FILE."""
    try:
        with (data_directory / CONFIG_FILE).open("rb") as stream:
            return _parse_tables(stream.read(MAX_CONFIG_BYTES + 1))
    except FileNotFoundError:
        return {}, {}
    except OSError as error:
        return {}, {WHOLE_FILE: str(error.strerror)}


@lru_cache(maxsize=2)
def _parse_tables(content: bytes) -> tuple[Tables, dict[str, str]]:
    try:
        tables = _parse_document(content).unwrap()
    except InputError as error:
        return {}, {WHOLE_FILE: str(error)}
    return tables, _find_table_errors(tables)


def _parse_document(content: bytes) -> tomlkit.TOMLDocument:
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"larger than the limit of {MAX_CONFIG_BYTES // 1000} kB")
    return parse_toml(content)


def _validate_tables(tables: Tables, errors: dict[str, str]) -> Config:
    return Config.model_validate({name: tables[name] for name in tables.keys() - errors})


def _find_table_errors(tables: Tables) -> dict[str, str]:
    """Return the first error of each invalid table, by table name."""
    errors = {}
    for name, table in tables.items():
        try:
            Config.model_validate({name: table})
        except ValidationError as error:
            errors[name] = format_validation_errors(error)[0]
        except InputError as error:
            errors[name] = f"{name}: {error}"
    return errors


def _is_device_unknown(tables: Tables, errors: dict[str, str]) -> bool:
    """Also true if `device` is outside [capture], as under a misspelt or missing heading."""
    is_misplaced = any(isinstance(tables.get(n), dict) and "device" in tables[n] for n in errors)
    return is_misplaced or bool(errors.keys() & {WHOLE_FILE, "capture", "device"})


def _choose_device(tables: Tables, snapshot: ConfigSnapshot) -> str:
    """An error never starts capture: "none" wins, then the last device, then a valid new one."""
    stated = [
        table.get("device") for table in (tables, *tables.values()) if isinstance(table, dict)
    ]
    valid = [str(name) for name in stated if not _find_table_errors({"capture": {"device": name}})]
    return "none" if "none" in valid else snapshot.device or next(iter(valid), "none")


def _preserve_settings(document: tomlkit.TOMLDocument, previous: Config) -> tomlkit.TOMLDocument:
    """Write the effective device and regions into valid tables that no longer state them."""
    errors = _find_table_errors(document.unwrap())
    stated, changes = _validate_tables(document.unwrap(), errors), dict[str, Tables]()
    if "capture" not in errors and stated.capture.device != previous.capture.device:
        changes["capture"] = {"device": previous.capture.device}
    if "privacy" not in errors and stated.privacy != previous.privacy:
        changes["privacy"] = dict(previous.privacy)
    return _apply_changes(document, changes)


def _take_snapshot(config: Config) -> ConfigSnapshot:
    return ConfigSnapshot(device=config.capture.device, privacy=config.privacy)


def _read_snapshot(data_directory: Path) -> ConfigSnapshot:
    try:
        return ConfigSnapshot.model_validate_json((data_directory / SNAPSHOT_FILE).read_bytes())
    except (OSError, ValidationError):
        return ConfigSnapshot()


def _write_snapshot(data_directory: Path, config: Config) -> None:
    (data_directory / SNAPSHOT_FILE).parent.mkdir(0o700, exist_ok=True)
    write_file(data_directory / SNAPSHOT_FILE, _take_snapshot(config).model_dump_json())


def _apply_changes(document: tomlkit.TOMLDocument, changes: ConfigChanges) -> tomlkit.TOMLDocument:
    changed = tomlkit.parse(document.as_string())
    for name, values in changes.items():
        if not isinstance(changed.get(name), dict):
            changed.pop(name, None)
            changed[name] = tomlkit.table()
        table: Any = changed[name]
        for key, value in to_jsonable_python(values).items():
            if value is None:
                table.pop(key, None)
            else:
                table[key] = value
    return changed
