"""A real, throw-away PostgreSQL server on loopback, one for each test process."""

import atexit
import itertools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psycopg
import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

# Neither PostgreSQL nor PgBouncer will run as root.
_USER = "nobody" if os.name == "posix" and os.geteuid() == 0 else None
_numbers = itertools.count()


def new_database():
    """The URL of a new, empty database. The test is skipped where PostgreSQL is not installed."""
    return server().new_database()


@cache
def server():
    started = Server()
    atexit.register(started.remove)
    return started


class Server:
    def __init__(self):
        initdb = _program("initdb")
        self.folder = _folder()
        self.port = _free_port()
        self._run(initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")
        self.control("start")

    def url(self, database="postgres", port=None):
        return f"postgresql://postgres@127.0.0.1:{port or self.port}/{database}"

    def new_database(self):
        name = f"test{next(_numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def execute(self, sql):
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(sql)

    def control(self, action, mode="fast"):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        # A restart or a DROP DATABASE would sync every earlier test's database. Only a power cut needs that.
        options += " -c fsync=off" if "PYTEST_VERSION" in os.environ else ""  # Benchmarks keep the real cost.
        self._run(_program("pg_ctl"), action, "-D", "data", "-l", "log", "-w", "-m", mode, "-o", options)

    def remove(self):
        self.control("stop", "immediate")
        shutil.rmtree(self.folder)

    @contextmanager
    def pooled(self, url):
        """The same database behind PgBouncer, which gives each transaction whichever connection is free."""
        program, port, database = _program("pgbouncer"), _free_port(), url.rpartition("/")[2]
        settings = self.folder / f"pgbouncer{port}.ini"
        settings.write_text(
            f"[databases]\n{database} = host=127.0.0.1 port={self.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
            "unix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        settings.chmod(0o644)
        with subprocess.Popen([program, "-q", settings], user=_USER, cwd=self.folder) as process:
            try:
                waiting = Retrying(stop=stop_after_delay(20), wait=wait_fixed(0.05), reraise=True)
                waiting(psycopg.connect, self.url(database, port)).close()
                yield self.url(database, port)
            finally:
                process.kill()

    def _run(self, *command):
        subprocess.run(command, user=_USER, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)


def _program(name):
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, folders)]))
    return found or pytest.skip(f"{name} is not installed")


def _folder():
    folder = Path(tempfile.mkdtemp(prefix="multiverse-postgres-"))
    if _USER:
        shutil.chown(folder, _USER)
    return folder


def _free_port():
    """One below those that the system gives to outgoing connections, so that it stays free until the server has it."""
    for attempt in Retrying(stop=stop_after_delay(20), reraise=True):
        with attempt, socket.socket() as probe:
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return probe.getsockname()[1]
    raise AssertionError("tenacity raises the last error")
