"""Server-side sessions, in memory, so that signing out and restarting both invalidate them."""

import secrets
import threading
import time
from dataclasses import dataclass, field

from phacobox.admin.accounts import Account, AccountList

MAX_SESSION_AGE_S = 12 * 3600
MAX_SESSIONS_PER_ACCOUNT = 20


@dataclass
class Session:
    name: str
    password_hash: str  # At sign-in: a password change ends the session.
    started_s: float
    last_active_s: float
    shown_once: dict[str, str] = field(default_factory=dict)  # Secrets, kept out of the cookie.


class SessionStore:
    """Uses the monotonic clock, because the unit's date can jump."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}
        self._lock = threading.Lock()
        self.clock = time.monotonic

    def create_session(self, account: Account) -> str:
        key, now_s = secrets.token_urlsafe(32), self.clock()
        with self._lock:
            own = [key for key, session in self._sessions.items() if session.name == account.name]
            for old in own[: 1 - MAX_SESSIONS_PER_ACCOUNT]:
                del self._sessions[old]
            self._sessions[key] = Session(account.name, account.password, now_s, now_s)
        return key

    def resume_session(
        self, key: str, account_list: AccountList, idle_timeout_s: float, active: bool
    ) -> tuple[Session, Account] | None:
        """Only an `active` request resets the idle timeout; polling is not active."""
        session, now_s = self._sessions.get(key), self.clock()
        if not session:
            return None
        account = account_list.find_account(session.name)
        expired = (
            now_s - session.last_active_s > idle_timeout_s
            or now_s - session.started_s > MAX_SESSION_AGE_S
        )
        if expired or not account or account.disabled or account.password != session.password_hash:
            self.end_session(key)
            return None
        if active:
            session.last_active_s = now_s
        return session, account

    def end_session(self, key: str) -> None:
        with self._lock:
            self._sessions.pop(key, None)

    def end_account_sessions(self, account: Account) -> None:
        with self._lock:
            self._sessions = {k: v for k, v in self._sessions.items() if v.name != account.name}
