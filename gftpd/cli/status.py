"""`gftpd status`: fetches an endpoint's status and prints it."""

import sys
from pathlib import Path

import msgspec
import urllib3

from gftpd.config.endpoint import AdminSection, Config
from gftpd.config.load import ConfigError, parse_config, read_config
from gftpd.frontend.monitoring.status import Health, Status
from gftpd.frontend.monitoring.status_terminal import print_status
from gftpd.wire.addresses import Address, parse_host_and_port

_TIMEOUT_SECONDS = 10.0
_MAX_RESPONSE_BYTES = 16 << 20
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def get_admin_url(config_path: Path | None) -> str:
    admin = parse_config(read_config(config_path), Config).admin if config_path else AdminSection()
    if admin is None:
        raise ConfigError("admin: the endpoint has no admin port; add an [admin] table and restart it")
    host, port = parse_host_and_port(admin.listen)
    return f"http://{Address(_LOOPBACK_BY_WILDCARD.get(host, host), port)}"


def show_status(url: str) -> int:
    """Print the status at `url`. Return 0 if its health is ok, 1 if it is not, and 2 if the request fails."""
    url = url if "://" in url else f"http://{url}"
    try:
        response = urllib3.request(
            "GET",
            f"{url.rstrip('/')}/status.json",
            timeout=_TIMEOUT_SECONDS,
            retries=False,
            preload_content=False,
        )
        status = msgspec.json.decode(response.read(_MAX_RESPONSE_BYTES), type=Status)
    except urllib3.exceptions.HTTPError as error:
        print(f"gftpd: no response from {url}: {error.__cause__ or error}", file=sys.stderr)
        return 2
    except msgspec.DecodeError:
        print(f"gftpd: {url} is not the admin port of this version of gftpd", file=sys.stderr)
        return 2
    print_status(status)
    return 0 if status.health is Health.OK else 1
