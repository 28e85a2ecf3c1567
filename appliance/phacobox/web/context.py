"""The application's shared state, the current user, and audit logging."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import cast

from flask import current_app, g, request
from werkzeug.local import LocalProxy

from phacobox.admin.accounts import Account, AccountStore
from phacobox.admin.audit_log import AuditLog
from phacobox.cases.video_cache import VideoCache
from phacobox.config.loader import load_config, save_config
from phacobox.config.schema import Config
from phacobox.labelling.frame_store import FrameStore
from phacobox.labelling.sam_cache import SamCache
from phacobox.service.ipc.messages import Status
from phacobox.service.link import Link, ServiceNotRunningError
from phacobox.storage.store import Store
from phacobox.web.auth.rate_limit import RateLimiter
from phacobox.web.auth.sessions import SessionStore

VIEW_LOG_INTERVAL_S = 600
# These work without the audit log: deletion frees space, and a patient's refusal must be obeyed.
ESSENTIAL_ENDPOINTS = ("case_edit.delete_case", "live.send_command", "auth.sign_out")


class AppContext:
    def __init__(self, data_directory: Path) -> None:
        self.store = Store(data_directory)
        self.accounts = AccountStore(self.store)
        self.audit = AuditLog(self.store)
        self.frames = FrameStore(self.store)
        self.link = Link(self.store.data_directory)
        self.sessions = SessionStore()
        self.rate_limiter = RateLimiter()
        self.sam_cache = SamCache()
        self.video_cache = VideoCache(self.store)
        self.edit_lock = threading.Lock()  # Makes a revision check and its edit atomic.
        self.export_lock = threading.Lock()
        self.reserved_upload_bytes: dict[int, int] = {}  # By id() of the request.
        self.command_authors: dict[str, str] = {}  # By the started case's id, or "skip".
        self._viewed_s: dict[tuple[str, ...], float] = {}
        self._view_lock = threading.Lock()

    @property
    def config(self) -> Config:
        return load_config(self.store.data_directory).config

    def get_status(self) -> Status | None:
        """Return None if the service is not running."""
        try:
            return self.link.status()
        except ServiceNotRunningError:
            return None

    def log_view_once(self, view: tuple[str, ...], write_log: Callable[[], None]) -> None:
        """`view` counts as logged only once `write_log` has succeeded."""
        oldest_s = time.monotonic() - VIEW_LOG_INTERVAL_S
        with self._view_lock:
            self._viewed_s = {key: at_s for key, at_s in self._viewed_s.items() if at_s > oldest_s}
            if view not in self._viewed_s:
                write_log()
                self._viewed_s[view] = time.monotonic()


context = cast(AppContext, LocalProxy(lambda: current_app.extensions["context"]))


def get_user() -> Account:
    return cast(Account, g.account)


def is_teacher() -> bool:
    return get_user().role == "teacher"


def get_client_address() -> str:
    return request.remote_addr or ""


def log_action(action: str, case_id: str = "", detail: str = "") -> None:
    """Append to the audit log. `detail` must not contain patient data."""
    event = get_user().name, action, case_id, detail, get_client_address()
    context.audit.record_event(*event, required=request.endpoint not in ESSENTIAL_ENDPOINTS)


def require_audit_log() -> None:
    """A change is logged after it is made, so refuse it beforehand if the log is unwritable."""
    if request.method == "POST" and request.endpoint not in ESSENTIAL_ENDPOINTS:
        context.audit.require_writable()


def log_view(action: str, case_id: str = "") -> None:
    """Log at most once per VIEW_LOG_INTERVAL_S, because a video takes many range requests."""
    view = get_user().name, action, case_id, get_client_address()
    context.log_view_once(view, lambda: log_action(action, case_id))


def update_config(table: str, **values: object) -> None:
    """Save `values` in `table` and log those that changed. None restores a key's default."""
    before = getattr(context.config, table)
    after = getattr(save_config(context.store.data_directory, {table: values}), table)
    changes = [
        f"{table}.{key} = {'…' if key == 'vlm_api_key' else getattr(after, key)}"
        for key in values
        if getattr(after, key) != getattr(before, key)
    ]
    if changes:
        log_action("changed the settings", detail="; ".join(changes))
