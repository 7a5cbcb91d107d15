"""The Butler's own I/O layer, on a write-once export with events."""

import json
import sys

import pytest

from tests.support.admin import get_metric
from tests.support.processes import run_program, wait_until

WRITE = "import sys, lsst.resources; lsst.resources.ResourcePath(sys.argv[1]).write(sys.argv[2].encode())"


@pytest.mark.parametrize("scheme", ["https", "davs"])
def test_butler_write_succeeds_once_and_emits_one_event(start_with_exports, webhook, pki, tmp_path, scheme):
    server = start_with_exports({"https": {}}, raw={"write_once": True, "events": {"webhook": webhook.url}})
    cert, key, authorities = str(pki.cert()), str(pki.key()), str(pki.ca_dir)
    endpoint = {"trusted_authorities": authorities, "user_cert": cert, "user_key": key}
    (tmp_path / "dav.yaml").write_text(
        json.dumps([{"base_url": f"davs://localhost:{server.https_port}/", **endpoint}])
    )
    env = pki.env(
        LSST_RESOURCES_WEBDAV_CONFIG=str(tmp_path / "dav.yaml"),
        REQUESTS_CA_BUNDLE=authorities,
        LSST_HTTP_AUTH_CLIENT_CERT=cert,
        LSST_HTTP_AUTH_CLIENT_KEY=key,
    )
    url = server.url("raw/night/f", scheme=scheme, port=server.https_port)

    run_program(sys.executable, "-c", WRITE, url, "exposure", env=env)
    again = run_program(sys.executable, "-c", WRITE, url, "forged", env=env, check=False)

    assert again.returncode != 0
    assert (server.root / "raw/night/f").read_bytes() == b"exposure"
    wait_until(lambda: get_metric(server, "gftpd_events_pending") == 0, "an empty outbox")
    assert webhook.get_event_paths() == ["/raw/night/f"]
