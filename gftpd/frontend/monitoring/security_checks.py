"""Finds the faults that keep valid users from logging in. Every function blocks."""

import glob
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from gftpd.auth.gridmap import GridMap, is_group_name
from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.namespace import ANONYMOUS
from gftpd.auth.tokens.scopes import is_within
from gftpd.auth.x509.ca_directory import CaState
from gftpd.auth.x509.distinguished_names import format_issuer
from gftpd.auth.x509.voms import shorten_fqan
from gftpd.config.endpoint import Config
from gftpd.config.https import Issuer
from gftpd.frontend.monitoring.findings import Finding, Severity

_CRL_WARNING_SECONDS = 86_400
_MAX_LISTED_CAS = 10


class SecurityReport(NamedTuple):
    findings: list[Finding]
    usable_ca_count: int
    crl_expiry: float | None
    """When the first CRL expires, or has expired."""
    certificate_expiry: float


def check_security(mapper: IdentityMapper, config: Config) -> SecurityReport:
    """Check the host certificate, the CA directory, the grid-mapfile, the ban file and the grants."""
    findings: list[Finding] = []
    host_certificate = mapper.host_credential.get().chain[0]
    if (expiry := host_certificate.not_valid_after_utc) < datetime.now(UTC):
        findings.append(
            Finding(Severity.OUTAGE, "host_cert", f"the host certificate expired on {expiry:%Y-%m-%d}")
        )
    try:
        gridmap = mapper.gridmap.get()
    except OSError:
        gridmap = None
    for message in mapper.find_problems():
        check = message.partition(":")[0].removeprefix("security.")
        is_outage = check == "gridmap" and gridmap is None
        findings.append(Finding(Severity.OUTAGE if is_outage else Severity.PROBLEM, check, message))
    vo_names = {os.path.dirname(path) for path in glob.glob("*/*.lsc", root_dir=config.security.voms_dir)}
    has_certificate_users = gridmap is None or gridmap.has_certificate_subjects() or bool(vo_names)
    cas = mapper.trust_store.inspect_cas()
    findings += _check_cas(cas, has_certificate_users, format_issuer(host_certificate))
    if gridmap:
        findings += _check_grants(config, gridmap, vo_names)
    return SecurityReport(
        findings,
        sum(not ca.error for ca in cas),
        min((ca.crl_expiry for ca in cas if ca.crl_expiry is not None), default=None),
        expiry.timestamp(),
    )


def check_issuer(url: str, ca_dir: str) -> Finding | None:
    """Fetch the keys of the issuer `url` as a node does, and return a finding if that fails."""
    from gftpd.auth.tokens.issuer_keys import IssuerKeys  # slow to import, and needed only with an issuer

    if error := IssuerKeys(url, ca_dir, time.time).find_fetch_error():
        return Finding(Severity.PROBLEM, "issuer", f"https.issuer: cannot fetch the keys of {url}: {error}")
    return None


def _check_cas(cas: list[CaState], has_certificate_users: bool, host_ca_name: str) -> list[Finding]:
    """A distribution has about 100 CAs, so a fault of one that no client uses is at most a warning."""
    problems, warnings, now = [], [], time.time()
    has_usable_ca = any(not ca.error for ca in cas)
    for ca in cas:
        is_needed = ca.is_used or (has_certificate_users and (ca.name == host_ca_name or not has_usable_ca))
        if ca.error and is_needed:
            problems.append(ca.error)
        elif ca.error and ca.has_crl_error:
            warnings.append(ca.error)
        elif not ca.error and ca.crl_expiry is not None and ca.crl_expiry - now < _CRL_WARNING_SECONDS:
            expiry = datetime.fromtimestamp(ca.crl_expiry, UTC)
            warnings.append(f"the revocation list of {ca.name} expires at {expiry:%Y-%m-%d %H:%M} UTC")
    results = []
    if not has_usable_ca:
        cause = "no CA is usable" if cas else "the directory has no readable CA certificate (HASH.0)"
        severity = Severity.OUTAGE if has_certificate_users else Severity.WARNING
        results.append((severity, f"{cause}, so every client certificate is rejected"))
    for severity, messages in ((Severity.PROBLEM, problems), (Severity.WARNING, warnings)):
        results += ((severity, message) for message in messages[:_MAX_LISTED_CAS])
        if len(messages) > _MAX_LISTED_CAS:
            results.append((severity, f"{len(messages) - _MAX_LISTED_CAS} more CAs have a {severity}"))
    return [Finding(severity, "ca_dir", f"security.ca_dir: {message}") for severity, message in results]


def _check_grants(config: Config, gridmap: GridMap, vo_names: set[str]) -> Iterator[Finding]:
    issuers = config.https.issuers if config.https else ()
    accounts = gridmap.list_accounts() | {issuer.user for issuer in issuers if issuer.user}
    for export in config.exports:
        for key, grants in (("read", export.read), ("write", export.write), ("delete", export.delete)):
            for grant in grants:
                if reason := _explain_unmatchable_grant(grant, accounts, vo_names, issuers):
                    message = f"export {export.path}: the {key} grant {grant!r} can never match: {reason}"
                    yield Finding(Severity.WARNING, "grant", message)


def _explain_unmatchable_grant(
    grant: str, accounts: set[str], vo_names: set[str], issuers: tuple[Issuer, ...]
) -> str | None:
    if grant == ANONYMOUS or grant in accounts or any(grant == issuer.url for issuer in issuers):
        return None
    if grant == "*":
        return None if accounts else "no identity is mapped to an account"
    if "*" in grant:
        return "grants have no wildcards"
    if "://" in grant:
        return "it is not exactly the url of an [[https.issuer]]"
    if not grant.startswith("/"):
        return "neither the grid-mapfile nor an issuer's `user` has that account"
    vo_name = grant.split("/")[1]
    if "=" in vo_name:
        return "it is a certificate subject; map that to an account in the grid-mapfile"
    if any(is_within(grant, group) for issuer in issuers for group in issuer.groups):
        return None
    if vo_name not in vo_names:
        return f"security.voms_dir has no {vo_name}/HOST.lsc, and no issuer's `groups` includes it"
    if not is_group_name(grant) or shorten_fqan(grant) != grant:
        return "expected /VO[/GROUP][/Role=ROLE], without Role=NULL or Capability=NULL"
    return None
