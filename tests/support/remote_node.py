"""A real `gftpd node` process."""

import json
import os
from pathlib import Path

import tomli_w

from tests.support.bug_records import GftpdProcess
from tests.support.endpoint import GFTPD, merge_settings
from tests.support.processes import allocate_port


def make_node_listener_settings(pki, local=0, host="127.0.0.1"):
    """Return settings for an `Endpoint` that accepts nodes with the host certificate."""
    return {
        "nodes": {
            "local": local,
            "listen": f"{host}:{allocate_port()}",
            "subjects": [pki.subject("localhost")],
        }
    }


class RemoteNode(GftpdProcess):
    """A context manager for a node of `endpoint`. `settings` and `launcher` are as for an `Endpoint`."""

    def __init__(self, directory, endpoint, settings=None, *, launcher=(), env=None):
        directory, pki = Path(directory), endpoint.pki
        directory.mkdir(parents=True, exist_ok=True)
        defaults = {
            "state_dir": directory / "state",
            "node": {
                "front_end": endpoint.settings["nodes"]["listen"],
                "subjects": [pki.subject("localhost")],
            },
            "security": endpoint.settings["security"],
        }
        config = directory / "node.toml"
        serializable_settings = json.loads(
            json.dumps(merge_settings(defaults, settings or {}), default=os.fspath)
        )
        config.write_text(tomli_w.dumps(serializable_settings))
        command = [*launcher, GFTPD, "node", "--config", config]
        super().__init__(command, directory / "node.log", env=pki.env(None, **env or {}))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
