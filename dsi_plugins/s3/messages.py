"""Encodes the requests of the S3 API and decodes its responses, without I/O.

Operations, parameters and result fields have the names of the API's reference. botocore does the same
from its service model, at ten times the cost for each request.
"""

import base64
import hashlib
from collections.abc import Callable, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_plus
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, tostring

from gftpd.dsi import Bytes, Failure

Result = dict[str, Any]

_OPERATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "head_object": ("HEAD", {}),
    "get_object": ("GET", {}),
    "put_object": ("PUT", {}),
    "copy_object": ("PUT", {}),
    "delete_object": ("DELETE", {}),
    "restore_object": ("POST", {"restore": ""}),
    "get_object_tagging": ("GET", {"tagging": ""}),
    "put_object_tagging": ("PUT", {"tagging": ""}),
    "create_multipart_upload": ("POST", {"uploads": ""}),
    "upload_part": ("PUT", {}),
    "upload_part_copy": ("PUT", {}),
    "list_parts": ("GET", {}),
    "complete_multipart_upload": ("POST", {}),
    "abort_multipart_upload": ("DELETE", {}),
    "list_objects_v2": ("GET", {"list-type": "2", "encoding-type": "url"}),
    "get_bucket_versioning": ("GET", {"versioning": ""}),
    "get_object_lock_configuration": ("GET", {"object-lock": ""}),
}
"""The method of each operation, and its constant query parameters."""
_QUERY_NAMES = {
    "ContinuationToken": "continuation-token",
    "Delimiter": "delimiter",
    "MaxKeys": "max-keys",
    "PartNumber": "partNumber",
    "PartNumberMarker": "part-number-marker",
    "Prefix": "prefix",
    "UploadId": "uploadId",
    "VersionId": "versionId",
}
_OBJECT_HEADER_NAMES = {
    "CacheControl": "cache-control",
    "ContentDisposition": "content-disposition",
    "ContentEncoding": "content-encoding",
    "ContentType": "content-type",
    "StorageClass": "x-amz-storage-class",
}
_REQUEST_HEADER_NAMES = _OBJECT_HEADER_NAMES | {
    "ChecksumCRC32": "x-amz-checksum-crc32",
    "ContentMD5": "content-md5",
    "CopySourceIfMatch": "x-amz-copy-source-if-match",
    "CopySourceRange": "x-amz-copy-source-range",
    "IfMatch": "if-match",
    "IfNoneMatch": "if-none-match",
    "Range": "range",
}
_FIELDS_BY_HEADER = {header: field for field, header in _OBJECT_HEADER_NAMES.items()} | {
    "content-length": "ContentLength",
    "content-range": "ContentRange",
    "etag": "ETag",
    "last-modified": "LastModified",
    "x-amz-archive-status": "ArchiveStatus",
    "x-amz-delete-marker": "DeleteMarker",
    "x-amz-restore": "Restore",
    "x-amz-version-id": "VersionId",
}
_METADATA_PREFIX = "x-amz-meta-"
_DOCUMENT_TAGS = {
    "MultipartUpload": "CompleteMultipartUpload",
    "RestoreRequest": "RestoreRequest",
    "Tagging": "Tagging",
}
_WRAPPED_ROOT_TAGS = ("CopyObjectResult", "CopyPartResult", "Error", "ObjectLockConfiguration")
_LIST_FIELDS_BY_TAG = {"Contents": "Contents", "CommonPrefixes": "CommonPrefixes", "Part": "Parts"}
_REQUIRED_FIELDS_BY_TAG = {
    "Contents": {"Key", "LastModified", "Size"},
    "CommonPrefixes": {"Prefix"},
    "Part": {"PartNumber", "Size"},
}


class Request(NamedTuple):
    method: str
    key: str | None
    """Percent-encoded. None for a request to the bucket."""
    query: list[tuple[str, str]]
    """Percent-encoded and sorted, as the signature requires."""
    headers: dict[str, str]
    """The names are in lower case."""
    body: Bytes | None
    needs_document: bool
    """True if status 200 precedes the work, so that only the XML of the response shows success."""


def encode_request(operation: str, parameters: Mapping[str, Any]) -> Request:
    method, constant_query = _OPERATIONS[operation]
    key, query, headers = None, dict(constant_query), {}
    body: Bytes | None = b"" if method in ("PUT", "POST") else None
    for name, value in parameters.items():
        if name == "Key":
            key = quote(value)
        elif name in _REQUEST_HEADER_NAMES:
            headers[_REQUEST_HEADER_NAMES[name]] = value
        elif name in _QUERY_NAMES:
            query[_QUERY_NAMES[name]] = quote(str(value), safe="")
        elif name == "Body":
            body = value
        elif name == "Metadata":
            headers |= {_METADATA_PREFIX + item.lower(): text for item, text in value.items()}
        elif name == "CopySource":
            headers["x-amz-copy-source"] = quote(f"{value['Bucket']}/{value['Key']}")
        else:
            root = Element(_DOCUMENT_TAGS[name], xmlns="http://s3.amazonaws.com/doc/2006-03-01/")
            body = tostring(_add_children(root, value), "utf-8")
            if name != "MultipartUpload":
                digest = hashlib.md5(body, usedforsecurity=False).digest()
                headers["content-md5"] = base64.b64encode(digest).decode()
    needs_document = operation in ("copy_object", "complete_multipart_upload")
    return Request(method, key, sorted(query.items()), headers, body, needs_document)


def decode_headers(headers: Mapping[str, str]) -> Result:
    result: Result = {"Metadata": {}}
    for name, value in headers.items():
        if field := _FIELDS_BY_HEADER.get(name):
            result[field] = _convert_value(field, value)
        elif name.startswith(_METADATA_PREFIX):
            result["Metadata"][name.removeprefix(_METADATA_PREFIX)] = value
    return result


def decode_document(document: bytes) -> Result | None:
    """Return the fields of an XML response, or None if it is not XML. An error has the field "Error"."""
    try:
        root = fromstring(document.lstrip())  # a store sends spaces while a slow request runs
    except (ParseError, LookupError, ValueError):  # the last two for an unsupported encoding
        return None
    result = _decode_children(root)
    if result.get("EncodingType") == "url":
        for field, name in (("Contents", "Key"), ("CommonPrefixes", "Prefix")):
            for item in result.get(field, ()):
                item[name] = unquote_plus(item[name])
    root_tag = root.tag.rpartition("}")[2]
    return {root_tag: result} if root_tag in _WRAPPED_ROOT_TAGS else result


def _add_children(parent: Element, fields: Mapping[str, Any]) -> Element:
    for name, value in fields.items():
        if name == "Parts":
            for part in value:
                _add_children(SubElement(parent, "Part"), part)
        elif name == "TagSet":
            tag_set = SubElement(parent, name)
            for tag in value:
                _add_children(SubElement(tag_set, "Tag"), tag)
        elif isinstance(value, dict):
            _add_children(SubElement(parent, name), value)
        else:
            SubElement(parent, name).text = str(value)
    return parent


def _decode_children(parent: Element) -> Result:
    """Return the fields of `parent`. A nested element that the plugin does not use becomes its own text."""
    result: Result = {}
    for child in parent:
        tag = child.tag.rpartition("}")[2]
        if tag in _LIST_FIELDS_BY_TAG:
            item = _decode_leaves(child)
            if not item.keys() >= _REQUIRED_FIELDS_BY_TAG[tag]:
                raise Failure(f"the S3 store's response has an incomplete {tag} element")
            result.setdefault(_LIST_FIELDS_BY_TAG[tag], []).append(item)
        elif tag == "TagSet":
            result[tag] = [_decode_leaves(element) for element in child]
        elif tag in ("Rule", "Error"):
            result[tag] = _decode_leaves(child)
        else:
            result[tag] = _convert_value(tag, child.text or "")
    return result


def _decode_leaves(parent: Element) -> Result:
    return {(tag := child.tag.rpartition("}")[2]): _convert_value(tag, child.text or "") for child in parent}


def _convert_value(field: str, text: str) -> Any:
    if field not in _CONVERTERS:
        return text
    try:
        return _CONVERTERS[field](text)
    except (ValueError, OverflowError):
        raise Failure(f"the S3 store's response has an invalid {field}") from None


@lru_cache(256)
def _parse_time(text: str) -> datetime:
    """Parse the date of a header, or the ISO 8601 time of a listing."""
    return datetime.fromisoformat(text) if text[:1].isdigit() else parsedate_to_datetime(text)


_CONVERTERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(
        ("ContentLength", "NextPartNumberMarker", "PartNumber", "Size"), lambda text: int(text or 0)
    ),
    **dict.fromkeys(("DeleteMarker", "IsTruncated"), lambda text: text.lower() == "true"),
    "LastModified": _parse_time,
}
