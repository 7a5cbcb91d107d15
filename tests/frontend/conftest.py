import pytest

from tests.faults.blocking_dsi import BLOCKING_DSI, PLUGIN_ENV
from tests.support.event_receivers import KafkaBroker, WebhookServer


@pytest.fixture
def stopped_webhook():
    webhook = WebhookServer()
    yield webhook
    webhook.stop()


@pytest.fixture
def webhook(stopped_webhook):
    return stopped_webhook.start()


@pytest.fixture
def broker(tmp_path):
    server = KafkaBroker(tmp_path)
    yield server
    server.process.kill()


@pytest.fixture
def start_with_exports(start_endpoint, tmp_path_factory):
    """Start a one-node endpoint with an admin port. Each keyword is an export and its directory in `root`."""

    def start(settings=None, **exports):
        root, tables = tmp_path_factory.mktemp("server"), []
        for name, changes in exports.items():
            (root / name).mkdir()
            grants = {"read": ["*"], "write": ["*"]}
            tables.append({"path": f"/{name}", "options": {"root": root / name}, **grants, **changes})
        common = {"nodes": {"local": 1}, "admin": {}, "export": tables}
        return start_endpoint(common | (settings or {}), root=root)

    return start


@pytest.fixture
def start_blocking_endpoint(start_endpoint, tmp_path):
    """Start a one-node endpoint that serves `BlockingPosix` as "/". Keywords change the export."""

    def start(**changes):
        root = tmp_path / "root"
        export = {"path": "/", "dsi": BLOCKING_DSI, "read": ["*"], "write": ["*"], "options": {"root": root}}
        settings = {"nodes": {"local": 1}, "admin": {}, "export": [export | changes]}
        return start_endpoint(settings, root=root, env=PLUGIN_ENV)

    return start
