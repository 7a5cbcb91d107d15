"""A temporary grid PKI, made by openssl and grid-proxy-init rather than by the code under test."""

import os
import socket
from pathlib import Path

from tests.support.processes import require_program, run_program

NAMESPACE = "/DC=org/DC=example"
MAPPED_USERS = ("alice", "bob")
UNMAPPED_USER = "mallory"


class Pki:
    """A CA, a certificate for localhost, and alice, bob and (in no map file) mallory with proxies."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.ca_dir = self.directory / "certificates"
        self.ca_dir.mkdir(parents=True)
        self.ca_cert, self.ca_key = self.cert("ca"), self.key("ca")
        self.host_cert, self.host_key = self.cert("localhost"), self.key("localhost")
        self._make_ca()
        self.issue_certificate(
            "localhost", f"subjectAltName=DNS:localhost,DNS:{socket.gethostname()},IP:127.0.0.1,IP:::1"
        )
        for user in (*MAPPED_USERS, UNMAPPED_USER):
            self.issue_certificate(user)
            self.make_proxy(user, self.proxy(user))
        self.gridmap = self.write_gridmap(self.directory / "grid-mapfile")

    def subject(self, name):
        return f"{NAMESPACE}/CN={name}"

    def cert(self, name="alice"):
        return self.directory / f"{name}-cert.pem"

    def key(self, name="alice"):
        return self.directory / f"{name}-key.pem"

    def proxy(self, user="alice"):
        """Return the path of the file with a user's proxy certificate, its key and its chain."""
        return self.directory / f"{user}.proxy"

    def env(self, user="alice", **variables):
        """Return the environment of a client that acts as `user`, or with None has no credential."""
        env = {name: value for name, value in os.environ.items() if not _is_client_setting(name)}
        env |= {"X509_CERT_DIR": self.ca_dir, "GFAL_PYTHONBIN": "/usr/bin/python3"}
        if user is not None:
            env["X509_USER_PROXY"] = self.proxy(user)
        return {name: str(value) for name, value in (env | variables).items()}

    def write_gridmap(self, path, account=None):
        """Map alice and bob to `account`, or each to the account of their own name."""
        path.write_text("".join(f'"{self.subject(user)}" {account or user}\n' for user in MAPPED_USERS))
        return path

    def issue_certificate(self, name, extension="extendedKeyUsage=clientAuth"):
        """Issue `cert(name)`. By default it is valid only for client authentication, like a real user's."""
        self._make_certificate(
            name,
            [
                "basicConstraints=critical,CA:FALSE",
                "keyUsage=critical,digitalSignature,keyEncipherment",
                extension,
            ],
            signer=["-CA", self.ca_cert, "-CAkey", self.ca_key],
        )

    def make_proxy(self, signer, path, *flags):
        """Write a proxy signed by a user (a name) or by another proxy (a path), with flags like -limited."""
        cert, key = (signer, signer) if isinstance(signer, Path) else (self.cert(signer), self.key(signer))
        program = require_program("grid-proxy-init", "globus-proxy-utils")
        run_program(program, "-certdir", self.ca_dir, "-cert", cert, "-key", key, "-out", path, *flags)
        return path

    def make_voms_proxy(
        self, user, path, fqans, *flags, vo="lsst", signer="localhost", key=None, uri="voms.example.org:15000"
    ):
        """Write a proxy with attributes from `signer`, signed by its own key or by that of `key`."""
        command = [
            require_program("voms-proxy-fake", "voms-clients"),
            "-certdir",
            self.ca_dir,
            "-rfc",
            "-out",
            path,
        ]
        command += ["-cert", self.cert(user), "-key", self.key(user), "-voms", vo, "-uri", uri, "-hours", 2]
        command += ["-hostcert", self.cert(signer), "-hostkey", self.key(key or signer), *flags]
        run_program(*command, *(argument for fqan in fqans for argument in ("-fqan", fqan)), env=self.env())
        return path

    def _make_ca(self):
        self._make_certificate("ca", ["keyUsage=critical,keyCertSign,cRLSign"])
        name = run_program("openssl", "x509", "-noout", "-subject_hash", "-in", self.ca_cert).stdout.strip()
        (self.ca_dir / f"{name}.0").write_bytes(self.ca_cert.read_bytes())
        (self.ca_dir / f"{name}.signing_policy").write_text(
            f"access_id_CA X509 '{self.subject('ca')}'\n"
            "pos_rights globus CA:sign\n"
            f"cond_subjects globus '\"{NAMESPACE}/*\"'\n"
        )

    def _make_certificate(self, name, extensions, signer=()):
        command = [
            require_program("openssl", "openssl"),
            "req",
            "-x509",
            "-days",
            7,
            "-subj",
            self.subject(name),
        ]
        command += ["-newkey", "rsa:2048", "-noenc", "-keyout", self.key(name), "-out", self.cert(name)]
        for extension in extensions:
            command += ["-addext", extension]
        run_program(*command, *signer)
        self.key(name).chmod(0o600)


def _is_client_setting(variable):
    """Return whether `variable` would give a test's clients the developer's credentials or web proxy."""
    return variable.startswith(("X509_", "GLOBUS_", "BEARER_TOKEN")) or variable.lower().endswith("_proxy")
