"""Runs the files of examples/cluster, with the addresses, ports, paths and credentials of a test."""

import contextlib
import re
import tomllib
from pathlib import Path

from tests.support.cluster import HAProxy, start_endpoints
from tests.support.endpoint import Endpoint, merge_settings
from tests.support.event_receivers import WebhookServer
from tests.support.postgres import PASSWORD, find_postgres_program, run_sql
from tests.support.processes import allocate_port, run_program
from tests.support.server_base import ServerDirectory

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/cluster"
BALANCER_SOURCE = "127.0.0.10"
"""The address from which HAProxy connects. Clients use 127.0.0.1."""
SERVER_NAMES = ["endpoint1", "endpoint2", "endpoint3"]


def create_example_database(postgres):
    """Run the example's SQL, and return the URL of its database."""
    for statement in ("DROP DATABASE IF EXISTS gftpd WITH (FORCE)", "DROP ROLE IF EXISTS gftpd"):
        run_sql(postgres.get_url(), statement)
    script = EXAMPLE_DIRECTORY / "create-database.sql"
    options = ["--no-psqlrc", "-v", "ON_ERROR_STOP=1", "-v", f"password={PASSWORD}", "-f", script]
    run_program(find_postgres_program("psql"), *options, postgres.get_url())
    return f"postgresql://gftpd:{PASSWORD}@{postgres.host}:{postgres.port}/gftpd"


def render_haproxy_config(endpoint_hosts, ports, source_host):
    """Return the example's configuration. `ports` maps each of its ports to another."""
    text = (EXAMPLE_DIRECTORY / "haproxy.cfg").read_text().replace("bind 192.0.2.10:", "bind 127.0.0.1:")
    text = re.sub(r"192\.0\.2\.1([123]):", lambda match: f"{endpoint_hosts[int(match[1]) - 1]}:", text)
    text = re.sub(r"\b(2811|8443|9811)\b", lambda match: str(ports[int(match[1])]), text)
    return text.replace("inter 2s", f"source {source_host} inter 250ms").replace(
        "timeout connect", "timeout check 10s\n    timeout connect"
    )


class ExampleCluster(ServerDirectory, contextlib.ExitStack):
    """A context manager. Its URLs lead to HAProxy, and the endpoints are on 127.0.0.11 to 127.0.0.13."""

    def __init__(self, directory, pki, postgres, minio, settings):
        contextlib.ExitStack.__init__(self)
        self._ports = {port: allocate_port() for port in (2811, 8443, 9811)}
        ServerDirectory.__init__(self, directory / "disk", self._ports[2811])
        self.directory, self.pki, self.postgres, self.minio = directory, pki, postgres, minio
        self.https_port, self._settings = self._ports[8443], settings

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.database_url = create_example_database(self.postgres)
            self._bucket_options = self.minio.create_bucket()
            self.webhook = WebhookServer().start()
            stack.callback(self.webhook.stop)
            hosts = ["127.0.0.11", "127.0.0.12", "127.0.0.13"]
            self.endpoints = start_endpoints(stack, [self._create_endpoint(host) for host in hosts])
            config = render_haproxy_config(hosts, self._ports, BALANCER_SOURCE)
            self.haproxy = stack.enter_context(HAProxy(self.directory / "haproxy", config))
            self.haproxy.wait_for_servers("gridftp", SERVER_NAMES)
            self.push(stack.pop_all())
        return self

    def https_url(self, name=""):
        return self.url(name, scheme="https", port=self.https_port)

    def read_stored_file(self, path):
        """Read the file that clients see at `path` from the storage itself."""
        _, export, name = path.split("/", 2)
        if export == "disk":
            return (self.root / name).read_bytes()
        return self.minio.client.get_object(Bucket=self._bucket_options["bucket"], Key=name)["Body"].read()

    def list_stored_paths(self):
        pages = self.minio.client.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket_options["bucket"]
        )
        paths = [f"/objects/{entry['Key']}" for page in pages for entry in page.get("Contents", ())]
        paths += [f"/disk/{path.name}" for path in self.root.iterdir()]
        return {path for path in paths if "/.gftpd-" not in path}

    def _create_endpoint(self, host):
        example = tomllib.loads((EXAMPLE_DIRECTORY / "gftpd.toml").read_text())
        endpoint = Endpoint(self.directory / host, self.pki, root=self.root)
        changes = {key: endpoint.settings[key] for key in ("state_dir", "security")}
        changes["security"] = {"run_as": None} | changes["security"]
        changes["cluster"] = {"database": self.database_url, "load_balancers": [BALANCER_SOURCE]}
        for table, port in (("gridftp", 2811), ("https", 8443), ("admin", 9811)):
            changes[table] = {"listen": f"{host}:{self._ports[port]}"}
        changes["nodes"] = {"local": 1}
        changes["export"] = [
            merge_settings(export, {"options": options, "events": {"webhook": self.webhook.url}})
            for export, options in zip(
                example["export"], ({"root": self.root}, self._bucket_options), strict=True
            )
        ]
        endpoint.settings = merge_settings(example, changes)
        endpoint.update_config(merge_settings({"gridftp": {}}, self._settings))
        endpoint.admin_url = lambda path="/": f"http://{host}:{self._ports[9811]}{path}"
        return endpoint
