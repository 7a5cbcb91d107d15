"""PROPFIND, PROPPATCH and the HTML listing."""

import hashlib
import os
import tempfile
from pathlib import Path
from urllib.parse import quote
from xml.etree import ElementTree

import pytest

from tests.support.files import write_random_file
from tests.webdav.client import Dav

OC_CHECKSUMS = '<checksums xmlns="http://owncloud.org/ns"><checksum>MD5:{}</checksum></checksums>'


def parse_multistatus(response):
    assert response.status == 207
    return {element.findtext("{DAV:}href"): element for element in ElementTree.fromstring(response.body)}


def list_statuses(element):
    return [int(status.text.split()[1]) for status in element.iter("{DAV:}status")]


def test_listing_starts_with_directory_and_has_every_entry(dav, https_endpoint):
    expected_sizes = {https_endpoint.path(): 0}
    for size in range(450):
        write_random_file(https_endpoint.root / f"f{size}", size)
        expected_sizes[https_endpoint.path(f"f{size}")] = size

    entries = parse_multistatus(dav("PROPFIND", Depth=1))

    sizes = {href: int(element.findtext(".//{DAV:}getcontentlength")) for href, element in entries.items()}
    assert next(iter(entries)) == https_endpoint.path()
    assert sizes == expected_sizes


def test_listing_of_entries_that_all_differ_equals_their_own_properties(dav, https_endpoint):
    names = [f"{index}{' &' * (index % 3)}" for index in range(12)]
    for index, name in enumerate(names):
        path = https_endpoint.root / name
        path.mkdir() if index % 4 == 0 else write_random_file(path, index)
        os.utime(path, (0, index * 123_456_789.25))
    expected_responses = {}
    for name in names:
        expected_responses |= parse_multistatus(dav("PROPFIND", quote(name), Depth=0))
    for response in expected_responses.values():  # only the requested directory has the quota
        properties = response.find(".//{DAV:}prop")
        properties[:] = [element for element in properties if "quota" not in element.tag]

    _, *responses = parse_multistatus(dav("PROPFIND", Depth=1)).values()

    assert len(responses) == len(names)
    assert set(map(ElementTree.tostring, responses)) == set(
        map(ElementTree.tostring, expected_responses.values())
    )


@pytest.mark.parametrize("name", [b"<script>&\"'", "é %41?#".encode(), b"\xff\x01"])
def test_file_name_is_escaped_in_xml_and_html(dav, https_endpoint, name):
    put_response = dav("PUT", quote(name), b"x")
    entries = parse_multistatus(dav("PROPFIND", Depth=1))
    page = dav("GET").body

    assert put_response.status == 201
    assert os.listdir(bytes(https_endpoint.root)) == [name]
    assert https_endpoint.path(quote(name)) in entries
    assert f'href="{https_endpoint.path(quote(name))}"'.encode() in page
    assert b"<script>" not in page


def test_quota_is_reported_for_directory_only(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 1)
    query = '<propfind xmlns="DAV:"><prop><quota-available-bytes/><x xmlns="a&amp;b"/></prop></propfind>'

    directory, file = parse_multistatus(dav("PROPFIND", "", query, Depth=1)).values()

    assert int(directory.findtext(".//{DAV:}quota-available-bytes")) > 0
    assert list_statuses(file) == [404]
    assert file.find(".//{a&b}x") is not None


def test_mtime_outside_four_digit_years_is_clamped(start_endpoint):
    expected_dates = {
        1_515_000_000_000: ("Fri, 31 Dec 9999 23:59:59 GMT", "9999-12-31T23:59:59Z"),
        -1_515_000_000_000: ("Mon, 01 Jan 0001 00:00:00 GMT", "0001-01-01T00:00:00Z"),
        1_798_894_257: ("Sat, 02 Jan 2027 12:50:57 GMT", "2027-01-02T12:50:57Z"),
    }
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:  # tmpfs stores any 64-bit time
        client = Dav(start_endpoint({"https": {}, "nodes": {"local": 1}}, root=Path(root)))
        for mtime, (http_date, iso_date) in expected_dates.items():
            content = write_random_file(Path(root, "f"), 10)
            os.utime(Path(root, "f"), (0, mtime))

            download, page = client("GET", "f"), client("GET")
            entry = parse_multistatus(client("PROPFIND", Depth=1))["/f"]

            assert (download.body, download.headers["Last-Modified"]) == (content, http_date)
            assert entry.findtext(".//{DAV:}getlastmodified") == http_date
            assert entry.findtext(".//{DAV:}creationdate") == iso_date
            assert http_date.encode() in page.body


@pytest.mark.parametrize(
    ("properties", "expected_statuses", "expected_mtime"),
    [
        ("<lastmodified>1000</lastmodified>", [200], 1000),
        ("<getlastmodified>Thu, 01 Jan 1970 00:16:40 GMT</getlastmodified>", [200], 1000),
        (
            "<lastmodified>1000</lastmodified>" + OC_CHECKSUMS.format(hashlib.md5(b"x").hexdigest()),
            [200],
            1000,
        ),
        ("<lastmodified>1000</lastmodified>" + OC_CHECKSUMS.format("0" * 32), [424, 409], 5),
        ('<lastmodified>1000</lastmodified><color xmlns="urn:x">red</color>', [424, 403], 5),
        ("<lastmodified>yesterday</lastmodified>", [409], 5),
    ],
    ids=range(6),
)
def test_proppatch_applies_all_updates_or_none(
    dav, https_endpoint, properties, expected_statuses, expected_mtime
):
    path = https_endpoint.root / "f"
    path.write_bytes(b"x")
    os.utime(path, (5, 5))

    response = dav(
        "PROPPATCH",
        "f",
        f'<propertyupdate xmlns="DAV:"><set><prop>{properties}</prop></set></propertyupdate>',
    )

    assert list_statuses(parse_multistatus(response)[https_endpoint.path("f")]) == expected_statuses
    assert path.stat().st_mtime == expected_mtime


def test_proppatch_with_read_only_token_returns_403(dav, https_endpoint):
    write_random_file(https_endpoint.root / "f", 1)
    client = Dav(https_endpoint, token=dav.request_macaroon("f", "DOWNLOAD,LIST"))
    body = (
        '<propertyupdate xmlns="DAV:"><set><prop><lastmodified>1</lastmodified></prop></set></propertyupdate>'
    )

    response = client("PROPPATCH", "f", body)

    assert response.status == 403
    assert b"does not allow set_metadata" in response.body
    assert (https_endpoint.root / "f").stat().st_mtime != 1
