"""pyftpdlib as a plain FTP server on loopback. Run as a module, it takes a root, a port and variants."""

import contextlib
import sys

from tests.support.processes import allocate_port, run_server_process


@contextlib.contextmanager
def serve_ftp(root, *variants):
    """Yield the URL of a server for `root`.

    The variant "legacy" has no MLST or MFMT and does not list dot files, like vsftpd by default.
    The variant "tls=FILE" offers TLS with the certificate and key in that PEM file.
    """
    port = allocate_port()
    command = [sys.executable, "-m", __name__, root, str(port), *variants]
    with run_server_process(command, port=port, log=root.parent / f"ftp-{port}.log"):
        yield f"ftp://alice:secret@127.0.0.1:{port}/"


def run_server(root, port, *variants):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.filesystems import AbstractedFS
    from pyftpdlib.handlers import FTPHandler, TLS_FTPHandler
    from pyftpdlib.servers import FTPServer

    class FileSystemWithoutDotFiles(AbstractedFS):
        def listdir(self, path):
            return [name for name in super().listdir(path) if not name.startswith(".")]

    FTPHandler.authorizer = DummyAuthorizer()
    FTPHandler.authorizer.add_user("alice", "secret", root, perm="elradfmwMT")
    FTPHandler.auth_failed_timeout = 0
    if "legacy" in variants:
        FTPHandler.abstracted_fs = FileSystemWithoutDotFiles
        FTPHandler.proto_cmds = {
            verb: spec for verb, spec in FTPHandler.proto_cmds.items() if verb not in ("MLST", "MLSD", "MFMT")
        }
    pem_files = [variant.removeprefix("tls=") for variant in variants if variant.startswith("tls=")]
    TLS_FTPHandler.certfile = pem_files[0] if pem_files else None
    FTPServer(("127.0.0.1", int(port)), TLS_FTPHandler if pem_files else FTPHandler).serve_forever()


if __name__ == "__main__":
    run_server(*sys.argv[1:])
