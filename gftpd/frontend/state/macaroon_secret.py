"""The secret that signs macaroons. In a cluster, the file in `state_dir` is a copy of the database's."""

import os
import secrets
from pathlib import Path

from gftpd.auth.tokens.macaroons import MIN_SECRET_BYTES, MacaroonIssuer
from gftpd.frontend.reactor_utils import run_in_thread
from gftpd.frontend.state.worker import StateWorker
from gftpd.runtime.log import log


class MacaroonSecret:
    def __init__(self, state_dir: str) -> None:
        self.value = b""
        """Empty unless the endpoint serves HTTPS."""
        self._path = Path(state_dir, "macaroon.secret")

    def load_or_create(self) -> None:
        """Read the file, which is created if it is missing. It blocks, and raises OSError or ValueError."""
        if not self._path.exists():
            self._write_file(secrets.token_bytes(MIN_SECRET_BYTES))
        MacaroonIssuer(secret := self._path.read_bytes())
        self.value = secret

    async def synchronize_with_cluster(self, worker: StateWorker) -> None:
        """Use the cluster's secret, and copy it to the file for a start while the database is down."""
        if not self.value:
            return
        secret = await worker.run(lambda store: store.cluster.share_secret("macaroon", self.value), True)
        if secret != self.value:
            try:
                MacaroonIssuer(secret)
                self.value = secret
                await run_in_thread(self._write_file, secret)
            except (OSError, ValueError) as error:
                log("cluster", error=f"cannot copy the macaroon secret from cluster.database: {error}")

    def _write_file(self, secret: bytes) -> None:
        temporary_path = self._path.with_suffix(".new")
        with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb", 0) as file:
            file.write(secret)
            os.fsync(file)
        temporary_path.replace(self._path)
