"""Storage that exists only inside one process requires a single data node."""

import pytest

from gftpd.config.load import ConfigError, parse_endpoint_config
from tests.support.endpoint import Endpoint
from tests.support.processes import wait_until


def format_config(url, nodes):
    return f'nodes = {{ {nodes} }}\n[[export]]\npath = "/"\ndsi = "fsspec"\noptions.url = "{url}"\n'.encode()


@pytest.mark.parametrize("url", ["memory://data", "zip::memory://data.zip"])
@pytest.mark.parametrize("nodes", ["local = 2", 'local = 1, listen = "127.0.0.1:0", subjects = ["/CN=node"]'])
def test_memory_export_with_several_nodes_is_rejected(url, nodes):
    with pytest.raises(ConfigError, match=r"each data node would have its own files.*\(line 5\)"):
        parse_endpoint_config(format_config(url, nodes))


@pytest.mark.parametrize(("url", "node_count"), [("memory://data", 1), ("file:///srv/data", 2)])
def test_single_node_or_shared_storage_is_accepted(url, node_count):
    config = parse_endpoint_config(format_config(url, f"local = {node_count}"))

    assert config.nodes.local == node_count


def test_reload_that_adds_memory_export_to_two_running_nodes_is_rejected(tmp_path, pki):
    endpoint = Endpoint(tmp_path / "endpoint", pki)
    endpoint.update_config({"nodes": {"local": 2}})
    export = {"path": "/", "dsi": "fsspec", "options": {"url": "memory://data"}}

    with endpoint:
        endpoint.reload({"nodes": {"local": 1}, "export": [export]})
        wait_until(lambda: '"reload"' in endpoint.read_log(), "the reload record")

    assert "each data node would have its own files" in endpoint.read_log()
