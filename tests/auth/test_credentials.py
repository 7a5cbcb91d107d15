"""Parsing and reloading of PEM credentials."""

import pytest

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.credentials import Credential, watch_credential
from tests.support.processes import run_program


def test_leaf_is_the_certificate_that_matches_the_key(pki, alice_proxy):
    credential = Credential.from_pem(pki.cert().read_bytes() + alice_proxy.to_pem())

    assert credential.chain[0] == alice_proxy.chain[0]


def test_invalid_pem_is_rejected_with_its_cause(pki):
    certificate, key = pki.cert().read_bytes(), pki.key().read_bytes()
    encrypted_key = run_program(
        "openssl", "pkey", "-in", pki.key(), "-aes128", "-passout", "pass:secret"
    ).stdout

    for pem, expected_message in [
        (certificate, "no readable PEM private key"),
        (key, "no readable PEM certificate"),
        (certificate + pki.key("bob").read_bytes(), "does not match"),
        (certificate + encrypted_key.encode(), "encrypted"),
    ]:
        with pytest.raises(AuthenticationError, match=expected_message):
            Credential.from_pem(pem)


def test_old_credential_is_used_until_both_files_are_renewed(pki, tmp_path):
    cert_path, key_path = tmp_path / "cert", tmp_path / "key"
    credential_file = watch_credential(str(cert_path), str(key_path))
    with pytest.raises(FileNotFoundError):
        credential_file.get()

    cert_path.write_bytes(pki.cert().read_bytes())
    key_path.write_bytes(pki.key().read_bytes())
    original = credential_file.get()
    cert_path.write_bytes(pki.cert("bob").read_bytes())
    during_renewal = credential_file.get()
    key_path.write_bytes(pki.key("bob").read_bytes())
    renewed = credential_file.get()

    assert original.subject == during_renewal.subject == pki.subject("alice")
    assert renewed.subject == pki.subject("bob")
