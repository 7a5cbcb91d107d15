"""A raw FTP client that logs in with MIT's GSSAPI library."""

import base64
import os

import pytest

from tests.support.ftp_client import RawFtpClient

if os.environ.get("CI"):
    import gssapi
else:
    gssapi = pytest.importorskip("gssapi", reason="it comes with the extra gftpd[kerberos]")


class KerberosFtpClient(RawFtpClient):
    context = None
    service = "ftp"

    def create_initial_token(self):
        name = gssapi.Name(f"{self.service}@localhost", gssapi.NameType.hostbased_service)
        flags = [gssapi.RequirementFlag.mutual_authentication, gssapi.RequirementFlag.replay_detection]
        self._pending_context = gssapi.SecurityContext(name=name, usage="initiate", flags=flags)
        return self._pending_context.step()

    def send_token(self, token):
        self.expect("AUTH GSSAPI", 334)
        return self.command(b"ADAT " + base64.b64encode(token))

    def authenticate_ticket(self):
        reply = self.send_token(self.create_initial_token())
        assert reply.code == 235, reply
        self._pending_context.step(base64.b64decode(reply.text.removeprefix("ADAT=")))
        self.context = self._pending_context
        return self

    def encode(self, line):
        plain = super().encode(line)
        if self.context is None:
            return plain
        return b"ENC " + base64.b64encode(self.context.wrap(plain, True).message) + b"\r\n"

    def _read_line(self):
        if self.context and not self._unwrapped:
            line = self._input.readline()
            is_wrapped = line.startswith(b"632")
            self._unwrapped = self.context.unwrap(base64.b64decode(line[4:])).message if is_wrapped else line
        return super()._read_line()
