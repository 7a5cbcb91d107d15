"""A real Rucio server. Its daemons run one cycle at a time, so that a test can act between them.

Rucio reads its configuration when it is imported, so each import is inside a method.
"""

import configparser
import contextlib
import importlib.util
import os
import secrets
import sys
from pathlib import Path

from tests.support.processes import allocate_port, run_program, run_server_process

SCOPE = "lsst"
_PROGRAM_DIRECTORY = Path(sys.executable).parent
_OPERATIONS = ("read", "write", "delete", "third_party_copy_read", "third_party_copy_write")
_ALEMBIC_LOGGING = {
    "loggers": {"keys": "root"},
    "handlers": {"keys": ""},
    "formatters": {"keys": ""},
    "logger_root": {"level": "INFO", "handlers": ""},
}


class RucioServer:
    """A context manager, for one use in a process. `client` is logged in as root."""

    def __init__(self, directory, database_url):
        self.directory = directory
        self.client_config, self.server_config = directory / "client.cfg", directory / "server.cfg"
        self._port = allocate_port()
        self._write_configs(database_url.replace("postgresql://", "postgresql+psycopg://"))

    def _write_configs(self, database_url):
        url, password = f"http://127.0.0.1:{self._port}", secrets.token_hex()
        client = {"rucio_host": url, "auth_host": url, "auth_token_file_path": self.directory / "token"}
        client |= {"account": "root", "auth_type": "userpass", "username": "operator", "password": password}
        migrations = Path(importlib.util.find_spec("rucio").origin).parent / "db/sqla/migrate_repo"
        alembic_config = self.directory / "alembic.ini"
        database_url = database_url.replace("%", "%%")
        server = {
            "common": {"loglevel": "INFO"},
            "database": {"default": database_url},
            "alembic": {"cfg": alembic_config},
            "bootstrap": {"userpass_identity": "operator", "userpass_pwd": password},
            "cache": {"url": self.directory / "no-memcached.sock"},
            "conveyor": {"transfertool": "fts3", "scheme": "davs"},
            "packet-marking": {"enabled": False},
            "api": {"endpoints": "accounts,auth,dids,replicas,rses,rules,scopes"},  # no traces
        }
        _write_ini(self.client_config, {"client": client})
        _write_ini(self.server_config, {"client": client} | server)
        alembic = {"alembic": {"script_location": migrations, "sqlalchemy.url": database_url}}
        _write_ini(alembic_config, alembic | _ALEMBIC_LOGGING)

    def __enter__(self):
        os.environ["RUCIO_CONFIG"] = str(self.server_config)
        from rucio.client import Client
        from rucio.db.sqla.util import build_database, create_base_vo, create_root_account

        build_database()
        create_base_vo()
        create_root_account()
        command = [_PROGRAM_DIRECTORY / "gunicorn", "--bind", f"127.0.0.1:{self._port}", "--threads", 4]
        command += ["--no-control-socket", "--preload", "rucio.web.rest.flaskapi.v1.main:application"]
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                run_server_process(command, port=self._port, log=self.directory / "rucio.log")
            )
            self.client = Client()
            self.client.add_scope("root", SCOPE)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def add_rse(self, rse, port, prefix, fts_url):
        """Register the export at localhost:`port`, with the settings that docs/rucio.md lists."""
        self.client.add_rse(rse)
        self.client.add_rse_attribute(rse, "fts", fts_url)
        self.client.add_rse_attribute(rse, "lfn2pfn_algorithm", "identity")
        self.client.set_local_account_limit("root", rse, -1)
        protocol = {"scheme": "davs", "hostname": "localhost", "port": port, "prefix": prefix}
        protocol |= {
            "impl": "rucio.rse.protocols.gfal.Default",
            "domains": {"wan": dict.fromkeys(_OPERATIONS, 1)},
        }
        self.client.add_protocol(rse, protocol)

    def add_rule(self, name, rse):
        [rule_id] = self.client.add_replication_rule([{"scope": SCOPE, "name": name}], 1, rse)
        return rule_id

    def get_rule_state(self, rule_id):
        return self.client.get_replication_rule(rule_id)["state"]

    def get_replica_states(self, name):
        """Return the state of the file's replica on each RSE that has one."""
        replicas = self.client.list_replicas([{"scope": SCOPE, "name": name}], all_states=True)
        return {rse: state for replica in replicas for rse, state in replica.get("states", {}).items()}

    def submit_transfers(self):
        from rucio.daemons.conveyor.submitter import submitter

        submitter(once=True, partition_wait_time=0)

    def finish_transfers(self):
        """Poll the submitted transfers, update their replicas, and queue the failed ones again."""
        from rucio.daemons.conveyor.finisher import finisher
        from rucio.daemons.conveyor.poller import poller

        poller(once=True, older_than=0, partition_wait_time=0)
        finisher(once=True, partition_wait_time=0)

    def run_conveyor(self):
        self.submit_transfers()
        self.finish_transfers()

    def repair_rule(self, rule_id):
        """Queue the transfers of a stuck rule again, without the usual delay of two hours."""
        from rucio.daemons.judge.repairer import rule_repairer

        self.client.update_replication_rule(rule_id, {"boost_rule": True})
        rule_repairer(once=True)

    def expire_rules(self, name, rse, *, purge_replicas):
        """End the file's rules on `rse`. A replica that is not purged stays until its space is needed."""
        from rucio.daemons.judge.cleaner import rule_cleaner

        for rule in list(self.client.list_did_rules(SCOPE, name)):
            if rule["rse_expression"] == rse:
                self.client.update_replication_rule(
                    rule["id"], {"lifetime": -1, "purge_replicas": purge_replicas}
                )
        rule_cleaner(once=True)

    def run_reaper(self, rse, env):
        """Run one cycle with the credentials in `env`. It also retries earlier failures."""
        arguments = ["--run-once", "--delay-seconds", 0, "--rses", rse]
        env = env | {"RUCIO_CONFIG": str(self.server_config)}
        print(run_program(_PROGRAM_DIRECTORY / "rucio-reaper", *arguments, env=env).stdout)

    def find_inconsistencies(self, rse, cache_directory):
        """Return the (status, path) pairs that the auditor's code finds in the newest dump of `rse`.

        The auditor daemon takes the catalogue's dumps from Hadoop, so this writes one from the catalogue.
        """
        from rucio.common.dumper.consistency import Consistency
        from rucio.daemons.auditor.srmdumps import Parser, download_rse_dump

        storage_dump, date = download_rse_dump(rse, Parser(), destdir=str(cache_directory))
        catalogue_dump = cache_directory / "catalogue"
        with catalogue_dump.open("w") as file:
            for name in self.client.list_dids(SCOPE, [{"name": "*"}], did_type="file"):
                if state := self.get_replica_states(name).get(rse):
                    print(rse, SCOPE, name, "", "", "", f"{SCOPE}/{name}", "", state[0], sep="\t", file=file)
        dumps = storage_dump, str(catalogue_dump), str(catalogue_dump)
        results = Consistency.dump(
            "consistency-manual", rse, *dumps, date=date, cache_dir=str(cache_directory)
        )
        return {(result.apparent_status, result.path) for result in results}


def _write_ini(path, sections):
    parser = configparser.RawConfigParser()
    parser.read_dict(sections)
    with path.open("w") as file:
        parser.write(file)
