"""A real MIT Kerberos realm on loopback."""

import os
from pathlib import Path

from tests.support.processes import allocate_port, require_program, run_program, run_server_process

REALM = "EXAMPLE.ORG"


class KerberosRealm:
    def __init__(self, directory):
        self.directory, self._port = Path(directory), allocate_port()
        config = self.directory / "krb5.conf"
        config.write_text(f"""
[libdefaults]
default_realm = {REALM}
dns_lookup_kdc = false
dns_lookup_realm = false
dns_canonicalize_hostname = false
qualify_shortname = ""
rdns = false
udp_preference_limit = 1
[realms]
{REALM} = {{
  kdc = 127.0.0.1:{self._port}
  database_name = {self.directory}/principals
  key_stash_file = {self.directory}/stash
}}
[kdcdefaults]
kdc_listen = 127.0.0.1:{self._port}
kdc_tcp_listen = 127.0.0.1:{self._port}
""")
        self.environment = {"KRB5_CONFIG": str(config), "KRB5_KDC_PROFILE": str(config)}
        self._run_program("kdb5_util", "krb5-kdc", "create", "-s", "-P", "test-password")

    def run_kdc(self):
        command = [require_program("krb5kdc", "krb5-kdc"), "-n"]
        return run_server_process(
            command, port=self._port, log=self.directory / "kdc.log", env=os.environ | self.environment
        )

    def create_keytab(self, principal, path):
        """Create `principal` if it is missing, and write a new key for it to `path`."""
        path.unlink(missing_ok=True)
        script = f"addprinc -randkey {principal}\nktadd -k {path} {principal}\n"
        self._run_program("kadmin.local", "krb5-admin-server", input=script)
        return path

    def obtain_ticket(self, user):
        """Run kinit for `user`, and return the environment of a client with that ticket."""
        name = user.encode().hex()
        keytab, cache = (
            self.create_keytab(user, self.directory / f"{name}.keytab"),
            self.directory / f"{name}.cache",
        )
        self._run_program("kinit", "krb5-user", "-k", "-t", keytab, "-c", cache, user)
        return self.environment | {"KRB5CCNAME": f"FILE:{cache}"}

    def _run_program(self, program, package, *arguments, **options):
        run_program(
            require_program(program, package), *arguments, env=os.environ | self.environment, **options
        )
