"""An endpoint that is started as root and drops its privileges."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from tests.support.endpoint import Endpoint, merge_settings


@contextlib.contextmanager
def create_unprivileged_endpoint(accounts, pki, run_as, settings=None, **options):
    """Yield an endpoint that is not started, outside pytest's directory, which only root may enter."""
    with tempfile.TemporaryDirectory(prefix="gftpd-accounts-") as name:
        directory = Path(name)
        directory.chmod(0o755)
        secrets = directory / "secrets"
        secrets.mkdir(mode=0o700)
        security = {
            "run_as": run_as,
            "service_account": accounts.service.pw_name,
            "ca_dir": shutil.copytree(pki.ca_dir, directory / "certificates"),
            "host_cert": shutil.copy(pki.host_cert, secrets),
            "host_key": shutil.copy(pki.host_key, secrets),
            "gridmap": secrets / "grid-mapfile",
        }
        accounts.write_gridmap(security["gridmap"], pki)
        server = Endpoint(directory, pki, {"security": security, "nodes": {"local": 1}}, **options)
        server.update_config(merge_settings({"export": [server.make_export(write=["*"])]}, settings or {}))
        server.config_file.chmod(0o600)
        if run_as != "$USER":
            os.chown(server.root, accounts.service.pw_uid, -1)
        try:
            yield server
        finally:
            if server.process:
                server.kill()
