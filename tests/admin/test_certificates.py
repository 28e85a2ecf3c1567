import time
from datetime import datetime, timezone

import pytest

from phacobox.admin import certificates
from phacobox.errors import InputError
from phacobox.storage.store import Store


def test_expired_certificate_is_refused_if_the_date_is_known(tmp_path, monkeypatch):
    store, issuer = Store(tmp_path / "unit"), Store(tmp_path / "issuer")
    monkeypatch.setattr(certificates, "VALID_UNTIL", datetime(2024, 6, 1, tzinfo=timezone.utc))
    certificates.create_self_signed_certificate(issuer, "localhost")
    pem = certificates.get_certificate_file(issuer).read_bytes()
    with pytest.raises(InputError, match="expired on 2024-06-01"):
        certificates.install_certificate(store, pem)
    assert certificates.describe_certificate(store) is None
    monkeypatch.setattr(time, "time", lambda: 86400.0)
    certificates.install_certificate(store, pem)
    assert not certificates.describe_certificate(store).own
