"""Formatting and comparison of distinguished names."""

from cryptography import x509

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.x509.certificate_authority import make_self_signed_credential
from gftpd.auth.x509.distinguished_names import format_subject, is_same_subject
from tests.support.processes import run_program


def test_formatted_subject_matches_openssl_output_and_aliases(pki):
    requested_subject = r"/C=DE/O=Zoë Lab/CN=host\/h.example.org/UID=z/emailAddress=z@example.org"
    pem = run_program(
        "openssl", "req", "-x509", "-utf8", "-key", pki.key(), "-subj", requested_subject
    ).stdout
    openssl_output = run_program(
        "openssl", "x509", "-noout", "-subject", "-nameopt", "compat", input=pem
    ).stdout

    subject = format_subject(x509.load_pem_x509_certificate(pem.encode()))

    assert subject == r"/C=DE/O=Zo\xC3\xAB Lab/CN=host/h.example.org/UID=z/emailAddress=z@example.org"
    assert is_same_subject(subject, openssl_output.strip().removeprefix("subject="))
    assert is_same_subject(subject, "/c=de/O=Zoë Lab/CN=host/h.example.org/USERID=z/Email=z@example.org")


def test_literal_escape_sequence_does_not_match_another_subject():
    subject = make_self_signed_credential(r"/CN=\x61lice").subject

    assert not is_same_subject(subject, "/CN=alice")


def test_line_breaks_are_escaped_in_subjects_and_error_messages():
    subject = make_self_signed_credential("/CN=a\r\nb").subject
    error = AuthenticationError("a\r\n230 b")

    assert subject == r"/CN=a\x0D\x0Ab"
    assert str(error) == "a??230 b"
