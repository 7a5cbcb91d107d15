"""A real PostgreSQL server from Debian, in a temporary directory."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.processes import Process, allocate_port, require_program, run_program

USER, PASSWORD = "tester", "pw-5d1c09e7"


def find_postgres_program(name):
    """Return the path of a server program, which Debian keeps out of PATH."""
    paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), key=lambda path: float(path.parts[-3]))
    return paths[-1] if paths else require_program(name, "postgresql")


class Postgres:
    """A context manager. The superuser `USER` logs in with `PASSWORD`. Under root it runs as nobody."""

    def __init__(self, host="127.0.0.1", settings=None):
        self.host, self.port = host, allocate_port()
        self.process = None
        self._settings = {"fsync": "off", "shared_buffers": "32MB", "unix_socket_directories": ""}
        self._settings |= {"listen_addresses": host, "port": self.port} | (settings or {})
        self._database_numbers = itertools.count(1)
        self._account = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.directory = Path(tempfile.mkdtemp(prefix="postgres-"))
            stack.callback(shutil.rmtree, self.directory)
            stack.callback(self.stop, signal.SIGQUIT)
            self._create_data_directory()
            self.start()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def get_url(self, database="postgres", password=PASSWORD, port=None):
        return f"postgresql://{USER}:{password}@{self.host}:{port or self.port}/{database}"

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"test{next(self._database_numbers)}"
        run_sql(self.get_url(), f"CREATE DATABASE {name}")
        return self.get_url(name)

    def start(self):
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        command = [find_postgres_program("postgres"), "-D", self.directory / "data", *options]
        self.process = Process(command, self.directory / "log", cwd=self.directory, **self._account)
        self.process.wait_until(self._accepts_logins, "a login")

    def stop(self, signal_number=signal.SIGINT):
        """Stop the server. SIGINT is a fast shutdown, and SIGQUIT a crash that needs recovery."""
        if self.process and self.process.popen.poll() is None:
            self.process.popen.send_signal(signal_number)
            self.process.popen.wait()

    def restart(self, signal_number=signal.SIGINT):
        self.stop(signal_number)
        self.start()

    @contextlib.contextmanager
    def suspend(self):
        """Stop all server processes with SIGSTOP during the block, so that no query is answered."""
        postmaster = psutil.Process(self.process.pid)
        postmaster.suspend()
        processes = [*postmaster.children(), postmaster]
        try:
            _signal_processes(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_processes(processes, signal.SIGCONT)

    def _create_data_directory(self):
        password_file = self.directory / "password"
        password_file.write_text(PASSWORD)
        if os.geteuid() == 0:
            account = pwd.getpwnam("nobody")
            self._account = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
            for path in (self.directory, password_file):
                os.chown(path, account.pw_uid, account.pw_gid)
        run_program(
            find_postgres_program("initdb"),
            *("--pgdata", self.directory / "data", "--username", USER, "--pwfile", password_file),
            *("--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"),
            cwd=self.directory,
            **self._account,
        )
        with (self.directory / "data/pg_hba.conf").open("a") as file:
            file.write("host all all samenet scram-sha-256\n")

    def _accepts_logins(self):
        try:
            return run_sql(self.get_url(), "SELECT 1")
        except psycopg.OperationalError:
            return False


def run_sql(url, statement, parameters=None):
    """Run one statement on a new connection, and return its rows."""
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


def _signal_processes(processes, signal_number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
