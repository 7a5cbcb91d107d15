"""Implements `gftpd check`."""

import os
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from gftpd.auth.identity_mapper import IdentityMapper
from gftpd.auth.reloading_file import open_read_only
from gftpd.cli.daemon_setup import check_ca_dir
from gftpd.cli.port_checks import check_ports
from gftpd.config.endpoint import Config
from gftpd.config.load import (
    parse_config,
    parse_endpoint_config,
    read_config,
)
from gftpd.dsi import Capability, Failure
from gftpd.frontend.events.outbox import create_destinations
from gftpd.frontend.monitoring.findings import Severity
from gftpd.frontend.monitoring.security_checks import check_issuer, check_security
from gftpd.frontend.monitoring.transfer_log import check_transfer_log
from gftpd.privsep.privileges import find_service_account, switch_account
from gftpd.runtime.formatting import escape_unprintable
from gftpd.state.connect import check_cluster_database
from gftpd.storage.backends import check_export_writable, probe_capabilities


def check_endpoint(path: Path) -> bool:
    """Validate the configuration at `path`, probe its exports, and return whether no error was found.

    The probes run as the service account, because that account must be able to reach the storage.
    """
    content = read_config(path)
    security = parse_config(content, Config).security
    account = find_service_account(security)
    open_once = cache(open_read_only)  # as in the server, some files may be readable only by root
    mapper = IdentityMapper(security, lambda file_path: os.dup(open_once(file_path)))
    gridmap = mapper.gridmap.get()
    if account:
        switch_account(account)
    config = parse_endpoint_config(content)  # The service account must be able to import the plugins.
    check_ca_dir(security)
    create_destinations(config, {})
    check_transfer_log(config.transfer_log)
    for message in (*gridmap.errors, *gridmap.warnings):
        print(f"gftpd: security.gridmap: {message}", file=sys.stderr)
    findings = [item for item in check_security(mapper, config).findings if item.check != "gridmap"]
    for issuer in config.https.issuers if config.https else ():
        findings += filter(None, [check_issuer(issuer.url, security.ca_dir)])
    findings += check_ports(config)
    for severity, _, message in findings:
        prefix = "warning: " if severity is Severity.WARNING else ""
        print(f"gftpd: {prefix}{escape_unprintable(message)}", file=sys.stderr)
    is_valid = not gridmap.errors and all(finding.severity is Severity.WARNING for finding in findings)
    if config.cluster.database is not None:
        try:
            check_cluster_database(config)
            print("cluster.database: ok")
        except Failure as error:
            is_valid = False
            print(f"gftpd: {error}", file=sys.stderr)
    for export in config.exports:
        try:
            capabilities = probe_capabilities(export)
            if export.write:
                check_export_writable(export, security.is_per_user)
            print(f"export {export.path}: ok")
            print(_format_capabilities(capabilities), end="")
        except Failure as error:
            is_valid = False
            if isinstance(error.__context__, OSError):
                print(f"gftpd: {error}; check its options", file=sys.stderr)
            else:  # a plugin reports the faults of its store as OSError, so this one is in its code
                traceback.print_exception(error.__context__)
                print(f"gftpd: {error}", file=sys.stderr)
    return is_valid


def _format_capabilities(capabilities: Sequence[Capability]) -> str:
    """Return a table with one line for each capability: its name, the result and the consequence."""
    name_width = max((len(capability.name) for capability in capabilities), default=0)
    results = {True: "yes", False: "no", None: "not tested"}
    rows = (
        f"  {capability.name:{name_width}}  {results[capability.is_supported]:10}  {capability.detail}"
        for capability in capabilities
    )
    return "".join(f"{row.rstrip()}\n" for row in rows)
