"""Copies an export's usage from gftpd's storage resource report into Rucio. Run it periodically.

    python report_space.py ARCHIVE_RAW https://archive.example.org:8443 raw

It needs Rucio's client configuration, and a proxy that has a grant on the export.
"""

import argparse
import json
import os
import ssl
import sys
from urllib.request import urlopen

from rucio.client import Client


def fetch_shares(endpoint_url: str) -> dict[str, dict]:
    """Return the report's shares by name. An export whose usage is unknown has none."""
    tls = ssl.create_default_context(capath=os.getenv("X509_CERT_DIR", "/etc/grid-security/certificates"))
    tls.load_cert_chain(os.getenv("X509_USER_PROXY", f"/tmp/x509up_u{os.getuid()}"))
    with urlopen(f"{endpoint_url}/.well-known/wlcg-srr.json", timeout=60, context=tls) as response:
        return {share["name"]: share for share in json.load(response)["storageservice"]["storageshares"]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Report an export's usage to Rucio.")
    for name in ("rse", "endpoint_url", "share"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    shares = fetch_shares(arguments.endpoint_url.rstrip("/"))
    if not (share := shares.get(arguments.share)):
        sys.exit(f"the report has no share {arguments.share!r}, only {sorted(shares)}")
    used_bytes = share["usedsize"]
    Client().set_rse_usage(arguments.rse, "storage", used_bytes, max(0, share["totalsize"] - used_bytes))


if __name__ == "__main__":
    main()
