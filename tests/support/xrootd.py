"""XRootD as a WebDAV server that does HTTP third-party copy, with macaroons."""

import base64
import os
import pwd
import shutil
import socket
import tempfile
from pathlib import Path

from tests.support.pki import MAPPED_USERS
from tests.support.processes import Process, allocate_port, require_program
from tests.support.server_base import PeerServer

CONFIG = """\
all.export /
all.sitename test{port}
all.adminpath {home}
all.pidpath {home}
oss.localroot {home}/root
xrootd.chksum adler32 md5

xrd.port {port}
xrd.allow host localhost
xrd.protocol XrdHttp:{port} libXrdHttp.so
xrd.tls {home}/cert.pem {home}/key.pem
xrd.tlsca certdir {home}/certificates

ofs.authorize
ofs.authlib ++ libXrdMacaroons.so
acc.authdb {home}/authdb
macaroons.secretkey {home}/secret

http.gridmap {home}/grid-mapfile
http.header2cgi Authorization authz
http.desthttps yes
http.exthandler xrdtpc libXrdHttpTPC.so
http.exthandler xrdmacaroons libXrdMacaroons.so
tpc.allow local
"""

# XRootD cannot be told to bind to loopback, but Debian's build takes a socket as from systemd.
# The socket arrives as standard input and is moved to descriptor 3.
SOCKET_ACTIVATION = ["sh", "-c", 'LISTEN_FDS=1 LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh"]


class XRootD(PeerServer):
    """An XRootD server as a context manager. It grants alice and bob all permissions.

    It refuses to run as root and so may be `nobody`, who cannot access pytest's directories. Its
    files are therefore in a new directory under `parent` or the system's temporary directory.
    """

    scheme = "https"

    def __init__(self, pki, parent=None):
        self._program = require_program("xrootd", "xrootd-server xrootd-server-plugins")
        self.directory = Path(tempfile.mkdtemp(prefix="xrootd-", dir=parent))
        super().__init__(self.directory / "root", allocate_port())
        self._pki = pki

    def _start(self, stack):
        stack.callback(shutil.rmtree, self.directory)
        self._write_files()
        account = self._chown_to_nobody() if os.geteuid() == 0 else {}
        command = [*SOCKET_ACTIVATION, self._program, "-I", "v4", "-c", self.directory / "config"]
        env = self._pki.env(None, X509_CERT_DIR=self.directory / "certificates")
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            process = Process(
                command, self.directory / "log", stdin=listener, cwd=self.directory, env=env, **account
            )
        stack.callback(process.kill)
        ready = f":{self.port} initialization completed"
        process.wait_until(lambda: ready in process.read_output(), "initialization")
        return process

    def _write_files(self):
        home = self.directory
        shutil.copytree(self._pki.ca_dir, home / "certificates")
        shutil.copy(self._pki.host_cert, home / "cert.pem")
        shutil.copy(self._pki.host_key, home / "key.pem")
        (home / "key.pem").chmod(0o400)
        self._pki.write_gridmap(home / "grid-mapfile")
        (home / "authdb").write_text("".join(f"u {user} / a\n" for user in MAPPED_USERS))
        (home / "secret").write_bytes(base64.encodebytes(os.urandom(64)))
        (home / "config").write_text(CONFIG.format(home=home, port=self.port))

    def _chown_to_nobody(self):
        nobody = pwd.getpwnam("nobody")
        for path in (self.directory, *self.directory.rglob("*")):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
