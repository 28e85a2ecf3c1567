import base64

import pyrage
import pytest

from phacobox.backup.repository import KEY_FILE, BackupRepository
from phacobox.errors import InputError


def test_excessive_work_is_retried_and_not_reported_as_a_wrong_passphrase(tmp_path, monkeypatch):
    salt, body = (base64.b64encode(bytes(size)).decode().rstrip("=") for size in (16, 32))
    header = f"age-encryption.org/v1\n-> scrypt {salt} 50\n{body}\n--- {body}\n"
    (tmp_path / KEY_FILE).write_bytes(header.encode() + bytes(32))
    with pytest.raises(InputError, match="too busy"):
        BackupRepository(tmp_path, "a few unrelated words")

    secret = str(pyrage.x25519.Identity.generate()).encode()
    tries = [lambda *_: secret, pyrage.passphrase.decrypt]
    monkeypatch.setattr(pyrage.passphrase, "decrypt", lambda *given: tries.pop()(*given))
    BackupRepository(tmp_path, "a few unrelated words")
    assert not tries
