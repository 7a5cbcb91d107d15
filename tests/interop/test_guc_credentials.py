"""globus-url-copy logs in, and authenticates data connections, with each credential_type of credential."""

import pytest

from tests.interop import AGAINST_GLOBUS
from tests.interop.routes import BETWEEN_GFTPDS, GET, PUT, THIRD_PARTY, use_routes
from tests.support.files import snapshot_directory
from tests.support.globus import run_globus_url_copy
from tests.support.pki import UNMAPPED_USER, Pki

# These make the server under test both the TLS server and the TLS client of a data connection.
use_both_tls_roles = use_routes(GET, "server-to-globus", "globus-to-server")


@use_routes(GET, PUT)
@pytest.mark.parametrize("options", ["", "-p 2", "-dcpriv", "-dcpriv -p 2"])
def test_copy_works_with_tls_1_2(route, options):
    route.env["GLOBUS_GSSAPI_MAX_TLS_PROTOCOL"] = "TLS1_2_VERSION"
    route.create_source_file()

    route.run_guc(*options.split())

    route.assert_copied()


@use_both_tls_roles
@pytest.mark.parametrize(
    "proxy_flags", [[[], [], []], [["-limited"]], [[], ["-limited"]]], ids=["deep", "limited", "deep-limited"]
)
def test_copy_works_with_proxy_chain(route, pki, tmp_path, proxy_flags):
    signer = "alice"
    for depth, flags in enumerate(proxy_flags):
        signer = pki.make_proxy(signer, tmp_path / f"proxy{depth}", "-valid", f"{9 - depth}:00", *flags)
    route.env["X509_USER_PROXY"] = str(signer)
    route.create_source_file(size=1000)

    route.run_guc()

    route.assert_copied()


@use_both_tls_roles
def test_copy_works_with_end_entity_certificate(route, pki):
    route.env = pki.env(None, X509_USER_CERT=pki.cert("alice"), X509_USER_KEY=pki.key("alice"))
    route.create_source_file(size=1000)

    route.run_guc()

    route.assert_copied()


@use_routes(*THIRD_PARTY)
@pytest.mark.parametrize("options", ["", "-dcpriv -p 2"])
@pytest.mark.parametrize("credential_type", ["self-signed", "proxy"])
def test_data_credential_allows_copy_between_two_users(route, pki, credential_type, options):
    logins = ["-src-cred", pki.proxy("alice"), "-dst-cred", pki.proxy("bob")]
    credential = pki.proxy("bob") if credential_type == "proxy" else "auto"
    route.create_source_file(size=1000)

    commands = route.run_guc(*logins, "-data-cred", credential, *options.split())

    assert "DCSC" in commands
    route.assert_copied()


def assert_login_rejected(route, result, cause):
    error_text = result.stderr.partition("\nerror: ")[2]
    assert result.returncode != 0
    assert "\n530" in error_text
    assert AGAINST_GLOBUS or cause in error_text
    assert snapshot_directory(route.destination.root) == {}


@use_routes(PUT, BETWEEN_GFTPDS)
def test_unmapped_user_gets_530(route, pki):
    route.create_source_file(size=10)

    result = run_globus_url_copy(*route.get_urls(), env=pki.env(UNMAPPED_USER), check=False)

    assert_login_rejected(route, result, "map")


@use_routes(PUT)
def test_known_subject_from_unknown_ca_gets_530(route, pki, tmp_path):
    untrusted_pki = Pki(tmp_path / "untrusted_pki")
    # Both CAs have the same subject hash, so the second file has the suffix .1.
    (untrusted_ca,) = untrusted_pki.ca_dir.glob("*.0")
    untrusted_ca.with_suffix(".1").write_bytes(pki.ca_cert.read_bytes())
    route.create_source_file(size=10)

    result = run_globus_url_copy(*route.get_urls(), env=untrusted_pki.env("alice"), check=False)

    assert_login_rejected(route, result, "unknown CA")
