import contextlib

import pytest

from tests.faults.blocking_dsi import BLOCKING_DSI, PLUGIN_ENV
from tests.support.endpoint import Endpoint


@pytest.fixture(scope="session")
def shared_endpoint_pair(tmp_path_factory, pki):
    """Two endpoints that export one directory as "/", and its subdirectory "once" as write-once."""
    root = tmp_path_factory.mktemp("pair") / "root"
    (root / "once").mkdir(parents=True)
    export = {"dsi": BLOCKING_DSI, "read": ["*"], "write": ["*", "anonymous"]}
    settings = {
        "nodes": {"local": 1},
        "gridftp": {"marker_interval": 0.05},
        "staging": {"marker_bytes": 1 << 20},
        "export": [
            export | {"path": "/", "options": {"root": root}, "read": ["*", "anonymous"]},
            export
            | {"path": "/once", "options": {"root": root / "once"}, "write": ["*"], "write_once": True},
        ],
    }
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Endpoint(
                    tmp_path_factory.mktemp("gftpd"), pki, settings | {"https": {}}, root=root, env=PLUGIN_ENV
                )
            )
            for _ in range(2)
        ]


@pytest.fixture
def endpoint_pair(shared_endpoint_pair):
    """Both endpoints, as seen from one new directory."""
    first, second = (endpoint.create_subdirectory() for endpoint in shared_endpoint_pair)
    second.root, second.prefix = first.root, first.prefix
    yield first, second
    print(first.read_log(), second.read_log())
    assert not first.get_log_records("bug") + second.get_log_records("bug")
