"""The requests to one bucket, and the mapping from paths to object keys."""

import errno
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from dsi_plugins.s3.messages import Result, encode_request
from dsi_plugins.s3.options import S3Options
from dsi_plugins.s3.transport import Transport
from gftpd.dsi import Bytes, Failure, Invalid, Unsupported

Response = Result

SMALL_OBJECT_BYTES = 256 << 10
"""Up to this size, transferring the data costs less than a round trip."""
_MAX_KEY_BYTES = 1024
_MAX_TAG_SET_BYTES = 64 << 10


class Bucket:
    def __init__(self, options: S3Options) -> None:
        self.name = options.bucket
        self.max_attempts = options.attempts
        self.root_prefix = "".join(f"{component}/" for component in options.prefix.split("/") if component)
        self._transport = Transport(options)
        self.endpoint_url = self._transport.url

    def close(self) -> None:
        self._transport.close()

    def to_key(self, path: str) -> str:
        key = self.root_prefix + path[1:]
        try:
            key_bytes = len(key.encode())
        except UnicodeEncodeError:
            raise Invalid("an S3 store accepts only names in UTF-8") from None
        if key_bytes > _MAX_KEY_BYTES:
            message = f"the S3 key has {key_bytes} bytes, which exceeds {_MAX_KEY_BYTES}"
            raise Failure(message, errno.ENAMETOOLONG)
        return key

    def to_prefix(self, path: str) -> str:
        """Return the common prefix of the keys in the directory `path`."""
        return self.to_key(path.rstrip("/") + "/")

    def send_request(self, operation: str, **parameters: Any) -> Response:
        """Send `operation` of the S3 API. The caller closes the "Body" that get_object returns."""
        return self._transport.send_request(encode_request(operation, parameters), operation == "get_object")

    def send_data(self, operation: str, data: Bytes, **parameters: Any) -> str:
        """Send a request whose body is `data`, and return the ETag of the response."""
        return get_etag(self.send_request(operation, Body=data, **parameters))

    def read_object(self, key: str, **parameters: Any) -> bytes:
        """Return the body of one GetObject response."""
        with closing(self.send_request("get_object", Key=key, **parameters)["Body"]) as body:
            return b"".join(iter(lambda: body.read(SMALL_OBJECT_BYTES), b""))

    def read_tags(self, key: str) -> list[dict[str, str]]:
        """Return the tag set of `key`. The range limits what a store that ignores `?tagging` sends."""
        response = self.send_request("get_object_tagging", Key=key, Range=f"bytes=0-{_MAX_TAG_SET_BYTES - 1}")
        if "TagSet" not in response:
            raise Unsupported("the S3 store ignores ?tagging")
        return list(response["TagSet"])

    def head_object(self, key: str) -> Response | None:
        """Return the metadata of the object `key`, or None if it does not exist."""
        try:
            return self.send_request("head_object", Key=key)
        except FileNotFoundError:
            return None

    def list_pages(self, prefix: str, **parameters: Any) -> Iterator[Response]:
        """Yield every page of a listing. Raise `Failure` rather than yield an incomplete listing."""
        while True:
            try:
                page = self.send_request("list_objects_v2", Prefix=prefix, **parameters)
            except FileNotFoundError:
                page = {}
            if "IsTruncated" not in page:
                raise Failure("the export's endpoint does not respond like an S3 store")
            yield page
            if not page["IsTruncated"]:
                return
            if page.get("NextContinuationToken") in (None, "", parameters.get("ContinuationToken")):
                raise Failure("the S3 store truncated a listing without a new continuation token")
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def list_keys(self, prefix: str, page_size: int = 1000) -> Iterator[str]:
        for page in self.list_pages(prefix, MaxKeys=page_size):
            yield from (item["Key"] for item in page.get("Contents", ()))

    def has_keys(self, prefix: str) -> bool:
        """Return True if a key starts with exactly `prefix`. Some stores also list normalised matches."""
        first_key = next(self.list_keys(prefix, page_size=1), None)
        return first_key is not None and first_key.startswith(prefix)


def get_etag(response: Response) -> str:
    """Return the ETag in quotes, which some stores omit from some responses, or "" if there is none."""
    etag = response.get("ETag", "").strip('"')
    return f'"{etag}"' if etag else ""
