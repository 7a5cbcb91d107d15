import shutil
from datetime import timedelta

import pytest

from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.reloading_file import open_read_only
from gftpd.auth.x509.certificate_authority import CertificateAuthority
from gftpd.config.endpoint import Config
from gftpd.config.exports import Export
from gftpd.config.https import HttpsSection, Issuer
from gftpd.config.security import SecuritySection
from gftpd.frontend.monitoring.security_checks import check_security
from tests.support.certificates import write_crl, write_lsc_file

ISSUER = Issuer("https://iam.example.org/", ("se",), user="robot", groups=("/cms",))


@pytest.fixture
def ca_dir(pki, tmp_path):
    directory = shutil.copytree(pki.ca_dir, tmp_path / "certificates")
    write_crl(pki, directory, lifetime=timedelta(hours=30))
    return directory


@pytest.fixture
def list_findings(pki, ca_dir, tmp_path):
    gridmap = pki.write_gridmap(tmp_path / "grid-mapfile")
    security = SecuritySection(
        *map(str, (pki.host_cert, pki.host_key, ca_dir, gridmap)), voms_dir=str(tmp_path / "voms")
    )
    mapper = IdentityMapper(security, open_read_only)

    def run_checks(*grants):
        config = Config(
            security=security, https=HttpsSection(issuers=(ISSUER,)), exports=(Export("/", write=grants),)
        )
        return [(finding.severity, finding.message) for finding in check_security(mapper, config).findings]

    return run_checks


def test_valid_files_and_grants_have_no_finding(list_findings, pki, tmp_path):
    write_lsc_file(pki, tmp_path / "voms")

    findings = list_findings("*", "anonymous", "alice", "robot", ISSUER.url, "/lsst/a/Role=b", "/cms/prod")

    assert findings == []


@pytest.mark.parametrize(
    ("grant", "cause"),
    [
        ("Alice", "has that account"),
        ("/DC=org/CN=alice", "certificate subject"),
        ("https://iam.example.org", "not exactly the url"),
        ("/atlas", "no atlas/HOST.lsc"),
        ("/lsst/*", "no wildcards"),
        ("/lsst/Role=NULL", "without Role=NULL"),
        ("/lsst/", "expected /VO"),
    ],
)
def test_unmatchable_grant_is_a_warning(list_findings, pki, tmp_path, grant, cause):
    write_lsc_file(pki, tmp_path / "voms")

    [(severity, message)] = list_findings(grant)

    assert severity == "warning"
    assert repr(grant) in message
    assert cause in message


def test_crl_that_expires_within_a_day_is_a_warning(list_findings, pki, ca_dir):
    write_crl(pki, ca_dir, lifetime=timedelta(hours=2))

    [(severity, message)] = list_findings()

    assert severity == "warning"
    assert f"{pki.subject('ca')} expires at" in message


def test_expired_crl_is_an_outage_only_without_another_ca(list_findings, pki, ca_dir):
    write_crl(pki, ca_dir, lifetime=timedelta(hours=-1))

    alone = list_findings()
    CertificateAuthority.create_self_signed("/CN=Other").install_in_directory(ca_dir)
    with_other_ca = list_findings()

    assert [severity for severity, _ in alone] == ["outage", "problem"]
    assert with_other_ca == [
        ("problem", f"security.ca_dir: the revocation list of {pki.subject('ca')} has expired")
    ]


def test_unreadable_crl_of_unused_ca_is_a_warning(list_findings, ca_dir, tmp_path):
    CertificateAuthority.create_self_signed("/CN=Other").install_in_directory(tmp_path / "other")
    next((tmp_path / "other").glob("*.0")).with_suffix(".r0").write_text("<html>404</html>")
    shutil.copytree(tmp_path / "other", ca_dir, dirs_exist_ok=True)

    findings = list_findings()

    assert findings == [("warning", "security.ca_dir: the revocation list of /CN=Other cannot be read")]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text("not a certificate"),
        lambda path: path.rename(path.with_name("00000000.0")),
        lambda path: path.with_suffix(".signing_policy").unlink(),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["removed", "malformed", "wrong hash", "no policy", "no directory"],
)
def test_ca_directory_without_usable_ca_is_an_outage(list_findings, ca_dir, damage):
    damage(next(ca_dir.glob("*.0")))

    severity, message = list_findings()[0]

    assert severity == "outage"
    assert "every client certificate is rejected" in message


def test_empty_ca_directory_is_a_warning_if_no_certificate_is_mapped(list_findings, ca_dir, tmp_path):
    next(ca_dir.glob("*.0")).unlink()
    (tmp_path / "grid-mapfile").write_text(f'"{ISSUER.url}#u1" alice\n')

    findings = list_findings()

    assert [severity for severity, _ in findings] == ["warning"]


def test_missing_gridmap_is_an_outage(list_findings, tmp_path):
    (tmp_path / "grid-mapfile").unlink()

    [(severity, message)] = list_findings("alice")

    assert severity == "outage"
    assert "cannot read its grid-mapfile" in message
