"""Identity mapping and its revalidation."""

import pytest

from gftpd.auth.errors import AuthenticationError
from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.reloading_file import open_read_only
from gftpd.auth.tokens.macaroons import MacaroonIssuer
from gftpd.config.security import SecuritySection
from tests.auth.helpers import get_allowed_activities

FORMAT_1_MACAROON = (
    "gftpd1.hqdzdWJqZWN0uy9EQz1vcmcvREM9ZXhhbXBsZS9DTj1hbGljZadleHBpcmVzy0HtzWbCAAAApHVzZXKlYWxpY2WmZ3Jvd"
    "XBzkaUvbHNzdKZpc3N1ZXKgpnNjb3Blc5GDqmFjdGl2aXRpZXOSpHN0YXSoZG93bmxvYWSkcGF0aKUvZGF0Ya5kaXJlY3Rvcnlfb"
    "25secI.sAgGNEiOnXfkPvobhPh5ug6z3FJJotDc0RPsy1FMVMs"
)
"""Issued by the first release to alice, for DOWNLOAD on /data, with the test's secret and clock."""


@pytest.fixture
def gridmap_path(pki, tmp_path):
    return pki.write_gridmap(tmp_path / "grid-mapfile")


@pytest.fixture
def mapper(pki, ca_dir, gridmap_path):
    settings = SecuritySection(str(pki.host_cert), str(pki.host_key), str(ca_dir), str(gridmap_path))
    return IdentityMapper(settings, open_read_only)


@pytest.fixture
def authorization(mapper, trust_store, alice_proxy):
    return mapper.map_peer(trust_store.verify_chain(alice_proxy.chain))


def test_macaroon_of_the_first_release_is_accepted(mapper):
    authorization = MacaroonIssuer(b"s" * 32, lambda: 4e9).verify(FORMAT_1_MACAROON)

    mapper.revalidate_authorization(authorization)

    assert (authorization.user, authorization.groups) == ("alice", ("/lsst",))
    assert get_allowed_activities(authorization, "/data/file") == {"stat", "download"}


def test_revalidation_fails_without_gridmap(mapper, authorization, gridmap_path):
    gridmap_path.unlink()

    with pytest.raises(AuthenticationError, match="cannot read its grid-mapfile"):
        mapper.revalidate_authorization(authorization)


def test_revalidation_fails_after_mapping_to_another_account(mapper, authorization, pki, gridmap_path):
    pki.write_gridmap(gridmap_path, "another")

    with pytest.raises(AuthenticationError, match="not mapped to the requested account"):
        mapper.revalidate_authorization(authorization)


def test_revalidation_fails_after_removal_of_the_ca(mapper, authorization, ca_dir):
    next(ca_dir.glob("*.0")).unlink()

    with pytest.raises(AuthenticationError, match=r"no longer in security\.ca_dir"):
        mapper.revalidate_authorization(authorization)


def test_problem_list_is_truncated_to_ten_lines(mapper, gridmap_path):
    gridmap_path.write_text("invalid\n" * 25)

    problems = mapper.find_problems()

    assert len(problems) == 11
    assert "15 more lines" in problems[-1]
