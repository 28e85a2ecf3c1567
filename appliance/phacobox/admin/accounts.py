"""User accounts. None is ever deleted, so that nobody inherits its name and its cases."""

import hashlib
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal, get_args

from pydantic import Field
from werkzeug.security import check_password_hash, generate_password_hash

from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument, StoredRecord
from phacobox.storage.person_names import clean_name, make_person_key
from phacobox.storage.retention_clock import DAY_S
from phacobox.storage.store import Store
from phacobox.util.files import lock_file, write_file

ACCOUNTS_FILE, SETUP_CODE_FILE = "accounts.json", "setup-code"
MIN_PASSWORD_LENGTH, MAX_PASSWORD_LENGTH = 10, 200
MAX_ACCOUNTS, MAX_TOKENS = 1000, 20
INVITATION_DAYS = 7
CODE_ALPHABET = "ABCDEFGHJKMNPQRSTVWXYZ23456789"  # no look-alike characters
INVALID_CODE_MESSAGE = "that code is wrong, used or out of date"

Role = Literal["trainee", "teacher", "engineer"]
ROLES: tuple[Role, ...] = get_args(Role)
TokenScope = Literal["cases", "metrics"]


class ApiToken(StoredRecord):
    id: str = Field(default_factory=lambda: secrets.token_hex(4))
    label: str
    scope: TokenScope
    digest: str


class Account(StoredRecord):
    name: str  # for signing in, and as the surgeon of a case
    role: Role
    password: str = ""  # a salted scrypt hash; empty until the invitation is accepted
    invitation: str = ""  # the digest of a one-time code
    invited_at_s: float = 0.0  # on the retention clock
    disabled: bool = False
    tokens: list[ApiToken] = []

    @property
    def key(self) -> str:
        return make_person_key(self.name)


class AccountList(JsonDocument):
    accounts: list[Account] = []

    def find_account(self, name: str) -> Account | None:
        key = make_person_key(name)
        return next((account for account in self.accounts if account.key == key), None)

    def get_account(self, name: str) -> Account:
        if account := self.find_account(name):
            return account
        raise InputError(f"there is no account called {name[:80]!r}")

    def add_account(self, name: str, role: Role) -> Account:
        if not (name := clean_name(name)):
            raise InputError("an account needs a name")
        if self.find_account(name):
            raise InputError(f"there is already an account called {name}")
        if len(self.accounts) >= MAX_ACCOUNTS:
            raise InputError(f"a unit holds at most {MAX_ACCOUNTS} accounts")
        self.accounts.append(account := Account(name=name, role=role))
        return account

    @property
    def has_teacher(self) -> bool:
        return any(other.role == "teacher" and not other.disabled for other in self.accounts)


class AccountStore:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._file = store.site_directory / ACCOUNTS_FILE
        self._lock = store.private_directory / "accounts.lock"
        self.setup_code_file = store.private_directory / SETUP_CODE_FILE

    def load_accounts(self) -> AccountList:
        return AccountList.load_or_default(self._file)

    @contextmanager
    def edit_accounts(self) -> Iterator[AccountList]:
        with lock_file(self._lock):
            account_list = self.load_accounts()
            had_teacher = account_list.has_teacher
            yield account_list
            if had_teacher and not account_list.has_teacher:
                raise InputError("the unit must keep at least one teacher")
            account_list.save(self._file)

    def get_setup_code(self) -> str | None:
        """Return the code that creates the first account, or None once a teacher exists."""
        with lock_file(self._lock):
            if self.load_accounts().has_teacher:
                self.setup_code_file.unlink(missing_ok=True)
                return None
            if not self.setup_code_file.exists():
                write_file(self.setup_code_file, _generate_code() + "\n", mode=0o600)
            return self.setup_code_file.read_text().strip()

    def check_setup_code(self, code: str) -> None:
        file = self.setup_code_file
        is_open = file.exists() and not self.load_accounts().has_teacher
        expected_code = file.read_text().strip() if is_open else ""
        if not expected_code or _hash_code(code) != _hash_code(expected_code):
            raise InputError(INVALID_CODE_MESSAGE)

    def create_first_account(self, code: str, name: str, role: Role, password: str) -> Account:
        with self.edit_accounts() as account_list:
            self.check_setup_code(code)
            account = account_list.add_account(name, role)
            account.password = hash_password(password)
            self.setup_code_file.unlink()
        return account

    def create_invitation(self, account: Account) -> str:
        """Revoke the password and tokens, and return a code. Call within `edit_accounts`."""
        code = _generate_code()
        account.password, account.tokens = "", []
        account.invitation, account.invited_at_s = _hash_code(code), self._store.get_elapsed_s()
        return code

    def accept_invitation(self, code: str, password: str) -> Account:
        with self.edit_accounts() as account_list:
            by_invitation = {account.invitation: account for account in account_list.accounts}
            account = by_invitation.get(_hash_code(code))
            oldest_s = self._store.get_elapsed_s() - INVITATION_DAYS * DAY_S
            if not account or account.disabled or account.invited_at_s < oldest_s:
                raise InputError(INVALID_CODE_MESSAGE)
            account.password, account.invitation = hash_password(password), ""
        return account

    def authenticate_password(self, name: str, password: str) -> Account | None:
        """Hashes even for an unknown `name`, so that timing does not reveal which names exist."""
        account = self.load_accounts().find_account(name)
        stored_hash = account.password if account and account.password else _get_dummy_hash()
        matches = check_password_hash(stored_hash, unicodedata.normalize("NFKC", password))
        return account if matches and account and not account.disabled else None

    def authenticate_token(self, secret: str, scope: TokenScope) -> Account | None:
        digest = _hash_secret(secret)
        for account in self.load_accounts().accounts:
            if any(token.digest == digest and token.scope == scope for token in account.tokens):
                return None if account.disabled else account
        return None


def add_token(account: Account, label: str, scope: TokenScope) -> str:
    """Return the new secret. Only its digest is stored."""
    if len(account.tokens) >= MAX_TOKENS:
        raise InputError(f"an account has at most {MAX_TOKENS} tokens; revoke one first")
    secret = f"phacobox_{secrets.token_urlsafe(32)}"
    account.tokens.append(ApiToken(label=label, scope=scope, digest=_hash_secret(secret)))
    return secret


def validate_password(password: str) -> None:
    if not MIN_PASSWORD_LENGTH <= len(password) <= MAX_PASSWORD_LENGTH:
        limits = f"from {MIN_PASSWORD_LENGTH} to {MAX_PASSWORD_LENGTH}"
        raise InputError(f"a password has {limits} characters")
    if len(set(password)) < 5:
        raise InputError("that password is too easy to guess; try a few unrelated words")


def hash_password(password: str) -> str:
    validate_password(password)
    return generate_password_hash(unicodedata.normalize("NFKC", password), "scrypt")


@cache
def _get_dummy_hash() -> str:
    return hash_password(secrets.token_urlsafe())


def _generate_code() -> str:
    return "-".join("".join(secrets.choice(CODE_ALPHABET) for _ in range(4)) for _ in range(3))


def _hash_code(code: str) -> str:
    return _hash_secret("".join(filter(str.isalnum, code.upper())))


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
