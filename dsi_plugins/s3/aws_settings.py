"""Completes an export's options from the environment and the AWS configuration files, with botocore."""

import os
import re
from typing import NamedTuple
from urllib.parse import SplitResult, quote, urlsplit

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import Credentials, ReadOnlyCredentials
from botocore.exceptions import NoCredentialsError
from botocore.httpsession import get_cert_path
from botocore.utils import check_dns_name, get_environ_proxies, validate_region_name

from dsi_plugins.probing import ProbeCache
from dsi_plugins.s3.errors import translate_botocore_errors
from dsi_plugins.s3.options import S3Options
from gftpd.dsi import Unsupported

DEFAULT_PORTS = {"http": 80, "https": 443}
_AWS_HOST = re.compile(r".*\.amazonaws\.com(\.cn)?")


class BucketAddress(NamedTuple):
    url: SplitResult
    """The bucket's own URL, without a trailing slash."""
    region: str
    proxy: SplitResult | None


class AwsSettings:
    def __init__(self, options: S3Options) -> None:
        self._options = options
        self._session = botocore.session.Session(profile=options.profile)
        self._credentials = ProbeCache[Credentials]()
        with translate_botocore_errors():
            get_variable = self._session.get_config_variable
            self.default_region: str = options.region or get_variable("region") or "us-east-1"
            ca_file = options.ca_file or get_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
            self.ca_file = str(ca_file or get_cert_path(True))

    def get_credentials(self) -> ReadOnlyCredentials:
        """Return the current keys. botocore renews temporary ones before they expire."""
        with translate_botocore_errors():
            return self._credentials.get_result(self._find_credentials).get_frozen_credentials()

    def locate_bucket(self, region: str) -> BucketAddress:
        bucket = self._options.bucket
        with translate_botocore_errors():
            validate_region_name(region)
            endpoint = urlsplit((self._options.endpoint_url or self._find_endpoint_url(region)).rstrip("/"))
            style = (self._session.get_config_variable("s3") or {}).get("addressing_style", "auto")
        # A reverse proxy may drop a default port from Host, which would invalidate the signature.
        endpoint = endpoint._replace(
            netloc=endpoint.netloc.removesuffix(f":{DEFAULT_PORTS.get(endpoint.scheme)}")
        )
        is_aws = not self._options.endpoint_url and _AWS_HOST.fullmatch(endpoint.hostname or "")
        if (style == "virtual" or (style == "auto" and is_aws)) and check_dns_name(bucket):
            url = endpoint._replace(netloc=f"{bucket}.{endpoint.netloc}")
        else:
            url = endpoint._replace(path=f"{endpoint.path}/{quote(bucket)}")
        return BucketAddress(url, region, _find_proxy(url))

    def _find_endpoint_url(self, region: str) -> str:
        client = self._session.create_client("s3", region, config=Config(signature_version=UNSIGNED))
        return str(client.meta.endpoint_url)

    def _find_credentials(self) -> Credentials:
        if self._options.access_key and self._options.secret_key:
            return Credentials(self._options.access_key, self._options.secret_key)
        if not (credentials := self._session.get_credentials()):
            raise NoCredentialsError
        return credentials


def _find_proxy(url: SplitResult) -> SplitResult | None:
    """Return the environment's proxy for `url`. Only plain HTTP reaches it, so another scheme is rejected."""
    if not (setting := get_environ_proxies(url.geturl()).get(url.scheme)):
        return None
    proxy = urlsplit(setting if "//" in setting else f"http://{setting}")
    if proxy.scheme not in ("http", ""):
        raise Unsupported(f"{url.scheme}_proxy must be an http:// URL, but its scheme is {proxy.scheme}")
    return proxy
