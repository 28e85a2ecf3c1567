"""Probes the VLM server without patient images, and requeues the cases that it missed."""

import hashlib
import json
import math
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from phacobox.analysis.verification.model_loader import open_vlm
from phacobox.analysis.verification.qualification import load_qualified_kinds, passes_colour_test
from phacobox.config.loader import load_config
from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument
from phacobox.storage.store import Store
from phacobox.vision.vlm_client import VlmError

STATUS_FILE, MISSED_DIRECTORY = "vlm-status.json", "vlm-missed"
PROBE_INTERVAL_S, RETRY_INTERVAL_S, MAX_PROBE_TIMEOUT_S = 900.0, 120.0, 120.0
MAX_MISSES = 5  # Per case: a server can pass the probe and still fail on real images.


class VlmServerStatus(JsonDocument):
    settings_digest: str = ""
    error: str = ""  # Completes "The VLM ...".
    qualified_kinds: list[str] = []


class VlmMonitor:
    def __init__(self, store: Store) -> None:
        self._store, self._digest, self._probed_s = store, "", -math.inf
        self.error = ""  # Of the last probe.

    def probe_if_due(self) -> bool:
        """Probe at intervals, and as soon as the settings change. Return whether it did."""
        settings = load_config(self._store.data_directory).config.second_look
        if (digest := _compute_digest(settings)) != self._digest:
            self._digest, self._probed_s, self.error = digest, -math.inf, ""
        interval_s = RETRY_INTERVAL_S if self.error else PROBE_INTERVAL_S
        is_enabled = settings.vlm_url and settings.vlm != "off"
        if not is_enabled or time.monotonic() - self._probed_s < interval_s:
            return False
        status = _probe_server(settings, self._store.site_directory)
        self._probed_s, self.error = time.monotonic(), status.error
        status.save(self._store.private_directory / STATUS_FILE)
        if not status.error:
            self._requeue_missed_cases()
        return True

    def _requeue_missed_cases(self) -> None:
        for marker in (self._store.private_directory / MISSED_DIRECTORY).glob("*"):
            with suppress(FileNotFoundError, InputError):
                if not (self._store.cases_directory / marker.name).exists():
                    marker.unlink()
                elif marker.stat().st_size < MAX_MISSES:
                    with self._store.edit_case(marker.name) as case:
                        if not case.video_removed:
                            case.queue_jobs("second_look")


def record_vlm_outcome(store: Store, case_id: str, missed: bool) -> None:
    """A case has a marker file, with one byte for each miss, until the VLM answers."""
    marker = store.private_directory / MISSED_DIRECTORY / case_id
    if missed:
        marker.parent.mkdir(exist_ok=True)
        with marker.open("ab") as stream:
            stream.write(b".")
    else:
        marker.unlink(missing_ok=True)


def load_vlm_status(store: Store, settings: VerificationSettings) -> VlmServerStatus | None:
    """Return None until the server has been probed with `settings`."""
    with suppress(OSError, InputError):
        status = VlmServerStatus.load(store.private_directory / STATUS_FILE)
        if status.settings_digest == _compute_digest(settings):
            return status
    return None


def _probe_server(settings: VerificationSettings, site_directory: Path) -> VlmServerStatus:
    status = VlmServerStatus(settings_digest=_compute_digest(settings))
    timeout_s = min(settings.vlm_timeout_s, MAX_PROBE_TIMEOUT_S)
    try:
        vlm = open_vlm(replace(settings, vlm_timeout_s=timeout_s))
        assert vlm
        with vlm:
            if not passes_colour_test(vlm, question_count=2):
                raise VlmError("fails the colour test, so it does not see images")
        status.qualified_kinds = load_qualified_kinds(vlm.identity, settings.models, site_directory)
    except VlmError as error:
        status.error = str(error)
    return status


def _compute_digest(settings: VerificationSettings) -> str:
    values = [settings.vlm, settings.vlm_url, settings.vlm_model, settings.vlm_api_key]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
