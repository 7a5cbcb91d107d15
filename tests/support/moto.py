"""moto, which imitates the archive storage classes and RestoreObject of Amazon S3."""

import sys

import urllib3

from tests.support.s3_servers import S3Server


class Moto(S3Server):
    def _start(self, stack):
        return self._start_gateway(
            stack, [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]
        )

    def set_restore_duration(self, seconds):
        """Make restores, also those that are running, stay in progress for `seconds`."""
        transition = {"progression": "time", "seconds": seconds} if seconds else {"progression": "immediate"}
        response = urllib3.request(
            "POST",
            f"{self.url}/moto-api/state-manager/set-transition",
            json={"model_name": "s3::keyrestore", "transition": transition},
        )
        assert response.status == 201, response.data

    def count_restore_requests(self, key):
        return (self.directory / "log").read_text().count(f"/{key}?restore")
