"""Ranged reads of one version of an object."""

import errno
import re
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress

from dsi_plugins.range_retry import CHUNK_BYTES, read_range_with_retries, translate_body_errors
from dsi_plugins.s3.bucket import SMALL_OBJECT_BYTES, Response, get_etag
from dsi_plugins.s3.checksums import compute_md5_etag
from dsi_plugins.s3.directories import get_mtime
from dsi_plugins.s3.errors import EmptyObjectError
from dsi_plugins.s3.glacier import parse_checksum_metadata
from dsi_plugins.s3.store import ObjectStore
from dsi_plugins.s3.tags import build_adler32_tag, parse_adler32_tag
from dsi_plugins.s3.transport import ResponseBody
from gftpd.dsi import Bytes, Changed, Offline, Source, Unavailable, Unsupported


class ObjectSource(Source):
    read_ahead = 4

    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store, self._key = store, key
        self._has_read_ranges = False
        self._first_bytes = b""
        """The start of the object. Opening with GET, not HEAD, makes a small download one request."""
        response = self._fetch_first_bytes()
        self.size = int(response.get("ContentRange", "").partition("/")[2] or response["ContentLength"])
        self.version = get_etag(response)
        self.mtime = get_mtime(response) if "LastModified" in response else None
        self._user_metadata = response["Metadata"]
        if 0 < len(self._first_bytes) == self.size:
            self._check_small_object()

    def read(self, offset: int, length: int) -> Iterator[Bytes]:
        end = offset + length
        if cached_bytes := self._first_bytes[offset:end]:
            yield cached_bytes
            offset += len(cached_bytes)
        yield from read_range_with_retries(self._read_chunks, offset, end, self._store.bucket.max_attempts)

    def verify(self) -> None:
        """Compare the ETag again on a store that ignores If-Match, which may overwrite a file in place."""
        if not self._has_read_ranges:
            return
        with suppress(FileNotFoundError, EmptyObjectError, Unsupported):
            if self._store.probe.has_conditional_get(self._key):
                return
        if get_etag(self._store.bucket.head_object(self._key) or {}) != self.version:
            raise Changed("the object was removed or replaced")

    def checksum(self, algorithm: str) -> str | None:
        if algorithm != "adler32":
            return None
        if len(self._first_bytes) == self.size:
            return f"{zlib.adler32(self._first_bytes):08x}"
        if adler32 := parse_checksum_metadata(self._user_metadata, self.version):
            return adler32
        return parse_adler32_tag(self._store.tags.read_tags(self._key) or {}, self.version)

    def remember(self, algorithm: str, value: str) -> None:
        if algorithm != "adler32" or not self._store.tags.is_writable():
            return
        # PutObjectTagging replaces the whole tag set, so the existing tags are read first.
        if (tags := self._store.tags.read_tags(self._key)) is not None:
            self._store.tags.write_tags(self._key, tags | build_adler32_tag(value, self.version))

    def _fetch_first_bytes(self) -> Response:
        """Set `_first_bytes`, and return the response that describes the object."""
        bucket = self._store.bucket
        try:
            response = bucket.send_request(
                "get_object", Key=self._key, Range=f"bytes=0-{SMALL_OBJECT_BYTES - 1}"
            )
            # If the body is interrupted, `read` fetches the bytes again.
            with closing(response["Body"]) as body, suppress(Unavailable):
                self._first_bytes = body.read(SMALL_OBJECT_BYTES)
            if response.get("ContentLength"):
                return response
        except EmptyObjectError:
            pass
        except Offline:
            self.is_offline = True
        # SeaweedFS responds to GET of a directory with an empty body, and to HEAD with 404.
        self._first_bytes = b""
        if (metadata := bucket.head_object(self._key)) is None:
            raise FileNotFoundError(errno.ENOENT, self._key)
        self.is_offline &= metadata["ContentLength"] > 0
        return metadata

    def _check_small_object(self) -> None:
        """Detect corruption in transit, since `checksum` is computed from the bytes that were received.

        An ETag that looks like an MD5 need not be one, so a mismatch is confirmed by a second read.
        """
        if (
            re.fullmatch('"[0-9a-f]{32}"', self.version)
            and compute_md5_etag(self._first_bytes) != self.version
        ):
            second_read = b"".join(self._read_chunks(0, self.size))
            if second_read != self._first_bytes and compute_md5_etag(second_read) != self.version:
                raise Unavailable("the data was corrupted between the S3 store and the data node")
            self._first_bytes = second_read

    def _read_chunks(self, offset: int, end: int) -> Iterator[bytes]:
        self._has_read_ranges = True
        with closing(self._open_range(offset, end)) as body, translate_body_errors():
            while chunk := body.read(CHUNK_BYTES):
                yield chunk

    def _open_range(self, offset: int, end: int) -> ResponseBody:
        if not self.version:
            raise Unsupported("the S3 store sends no ETag, so a download could mix two versions")
        byte_range = f"{offset}-{end - 1}"
        try:
            response = self._store.bucket.send_request(
                "get_object", Key=self._key, Range=f"bytes={byte_range}", IfMatch=self.version
            )
        except (FileNotFoundError, EmptyObjectError):
            raise Changed("the object was removed or replaced") from None
        body: ResponseBody = response["Body"]
        if get_etag(response) != self.version:
            body.close()
            raise Changed("the object was replaced")
        if not response.get("ContentRange", "").startswith(f"bytes {byte_range}/") or (
            response.get("ContentLength") != end - offset
        ):
            body.close()
            raise Unsupported(f"the S3 store did not return the requested range {byte_range}")
        return body


class ScrubSource(ObjectSource):
    def checksum(self, algorithm: str) -> str | None:
        """Return None for a small object, which has no tag."""
        return super().checksum(algorithm) if self.size > SMALL_OBJECT_BYTES else None
