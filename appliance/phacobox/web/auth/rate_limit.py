"""Rate limits on failed authentication and on API requests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from limits import parse
from limits.storage import MemoryStorage
from limits.strategies import MovingWindowRateLimiter
from werkzeug.exceptions import TooManyRequests

from phacobox.errors import InputError
from phacobox.storage.person_names import MAX_NAME_LENGTH, make_person_key

# Failure limits. BY_NAME is high, so that it is hard to lock out a colleague.
BY_NAME_AND_ADDRESS = parse("5 per 5 minutes")
BY_NAME = parse("60 per hour")
BY_ADDRESS = parse("30 per 5 minutes")
BY_TOKEN = parse("1200 per minute")  # Requests; each adds an audit log entry.


class RateLimiter:
    def __init__(self) -> None:
        self._limiter = MovingWindowRateLimiter(MemoryStorage())
        self._lock = threading.Lock()  # Also bounds the memory used by scrypt.

    def count_request(self, account: str) -> None:
        if not self._limiter.hit(BY_TOKEN, "token", account):
            message = f"An account’s tokens may make {BY_TOKEN.amount:,} requests a minute."
            raise TooManyRequests(message, retry_after=BY_TOKEN.get_expiry())

    @contextmanager
    def limit_failures(
        self, address: str, name: str = "", password_hash: str = ""
    ) -> Iterator[None]:
        """Count an InputError from the block as a failure; raise 429 past the limits.

        Failures are counted per `password_hash`, so a reset, even by another process, clears them.
        """
        key = make_person_key(name[: 2 * MAX_NAME_LENGTH])
        limits = [(BY_ADDRESS, address)]
        if key:
            limits += [
                (BY_NAME_AND_ADDRESS, f"{address} {key} {password_hash}"),
                (BY_NAME, f"{key} {password_hash}"),
            ]
        with self._lock:
            if not all(self._limiter.test(*limit) for limit in limits):
                message = "Too many failed attempts. Wait a few minutes, then try again."
                raise TooManyRequests(message, retry_after=BY_ADDRESS.get_expiry())
            try:
                yield
            except InputError:
                for limit in limits:
                    self._limiter.hit(*limit)
                raise
