"""Rucio's and the Butler's clients, each in a process of its own since they read their settings on import.

Each stores the file `f` as new/deep/final under a URL, and downloads it as `downloaded`.
"""

import json
import os
import sys
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

PROXY, CA_FILE = os.environ["X509_USER_PROXY"], os.environ["CA_FILE"]


def run_rucio(base_url):
    Path("rucio.cfg").write_text("[client]\n")
    os.environ["RUCIO_CONFIG"] = os.path.abspath("rucio.cfg")
    from rucio.rse.protocols.webdav import Default

    url, final = urlsplit(base_url), f"{base_url}new/deep/final"
    attributes = {"scheme": "https", "hostname": url.hostname, "port": url.port, "prefix": url.path}
    protocol = Default(
        attributes | {"auth_token": None}, {"rse": "TEST", "deterministic": False, "sign_url": None}
    )
    protocol.connect()
    assert not protocol.exists(final)
    protocol.put("f", f"{final}.rucio.upload", ".")
    assert int(protocol.stat(f"{final}.rucio.upload")["filesize"]) == os.path.getsize("f")
    protocol.rename(f"{final}.rucio.upload", final)
    protocol.get(final, "downloaded")
    protocol.put("f", f"{base_url}new/intermediate.rucio.upload", ".")
    protocol.delete(f"{base_url}new/intermediate.rucio.upload")
    protocol.session.cert = PROXY  # Rucio sets no client certificate for this request
    assert all(int(number) > 0 for number in protocol.get_space_usage())
    return protocol, final


def run_rucio_write_once(base_url):
    from rucio.common.exception import FileReplicaAlreadyExists, RucioException

    protocol, final = run_rucio(base_url)
    Path("other").write_bytes(b"other")
    protocol.put("other", f"{final}.rucio.upload", ".")
    with pytest.raises(FileReplicaAlreadyExists):
        protocol.put("other", final, ".")
    with pytest.raises(RucioException):
        protocol.rename(f"{final}.rucio.upload", final)
    with pytest.raises(RucioException):
        protocol.delete(final)
    protocol.delete(f"{final}.rucio.upload")


def run_lsst_resources(base_url):
    origin = f"davs://{urlsplit(base_url).netloc}/"
    endpoint = {"base_url": origin, "trusted_authorities": CA_FILE, "user_cert": PROXY, "user_key": PROXY}
    Path("webdav.yaml").write_text(json.dumps([endpoint]))
    os.environ["REQUESTS_CA_BUNDLE"] = CA_FILE  # it overrides the setting below
    os.environ.update(
        LSST_RESOURCES_WEBDAV_CONFIG=os.path.abspath("webdav.yaml"),
        LSST_HTTP_CACERT_BUNDLE=CA_FILE,
        LSST_HTTP_AUTH_CLIENT_CERT=PROXY,
        LSST_HTTP_AUTH_CLIENT_KEY=PROXY,
    )
    from lsst.resources import ResourcePath

    content = Path("f").read_bytes()
    first, intermediate, final = (
        ResourcePath(f"{base_url}new/deep/{name}") for name in ("first", "intermediate", "final")
    )
    first.write(content)
    intermediate.transfer_from(first, "copy")
    final.transfer_from(intermediate, "move")
    first.remove()
    assert final.size() == len(content)
    assert [files for _, _, files in final.parent().walk()] == [["final"]]
    Path("downloaded").write_bytes(final.read())
    with ResourcePath(f"{base_url}bundle.zip").open("rb") as file, zipfile.ZipFile(file) as bundle:
        assert bundle.read("member") == content


if __name__ == "__main__":
    name, _, scheme = sys.argv[1].partition("-")
    {"rucio": run_rucio, "rucio_write_once": run_rucio_write_once, "lsst": run_lsst_resources}[name](
        sys.argv[2].replace("https", scheme or "https", 1)
    )
