"""What an action touches, in one spelling, so that an allowlist can compare it with what a user wrote."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass(frozen=True)
class Endpoint:
    """A server's host and port, and for PostgreSQL one of its databases."""

    host: str
    port: int | None
    database: str | None = None

    def __str__(self) -> str:
        return self.host + (f":{self.port}" if self.port else "") + (f"/{self.database}" if self.database else "")


@dataclass(frozen=True)
class Lookup:
    """The look-up of a host's name, which comes before a connection to it."""

    host: str


@dataclass(frozen=True)
class Handle:
    """An object that has no address, such as a database in memory, by its `id`."""

    id: int


Resource = Path | Endpoint | Lookup | Handle

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::"})
# Where libpq's usual builds look for the local server when no host is given.
_DEFAULT_SOCKET_FOLDERS = frozenset({"", "/tmp", "/run/postgresql", "/var/run/postgresql"})
_PORTS = {
    "http": 80,
    "ws": 80,
    "https": 443,
    "wss": 443,
    "redis": 6379,
    "rediss": 6379,
    "mysql": 3306,
    "mariadb": 3306,
    "mongodb": 27017,
    "amqp": 5672,
    "amqps": 5671,
    "smtp": 25,
    "bolt": 7687,
    "neo4j": 7687,
}
_HOST_AND_PORT = re.compile(r"(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})")
_SETTING = re.compile(r"(\w+)\s*=\s*(?:'((?:\\.|[^'\\])*)'|((?:\\.|\S)*))")
_KEYWORD_DSN = re.compile(r"(^|\s)(host|hostaddr|dbname|port)\s*=")


def file_at(path: str | bytes | os.PathLike[str]) -> Path:
    """The file that a write to this path reaches, through any symbolic links."""
    return Path(os.path.realpath(os.fsdecode(path)))


def host_name(host: str | bytes) -> str:
    """One name for all the ways of saying this machine."""
    name = os.fsdecode(host)
    name = name if name.startswith("/") else name.strip("[]").rstrip(".").lower()
    return "localhost" if name in _LOOPBACK else name


def endpoint(host: str | bytes, port: int | str | None) -> Endpoint:
    """A host and a port in the one spelling. A port that is a service's name counts as unknown."""
    return Endpoint(host_name(host), int(port) if str(port).isdecimal() and port else None)


def socket_address(address: object) -> tuple[Resource, ...]:
    """What a socket's address stands for: a host and port, or the file of a Unix socket."""
    if isinstance(address, tuple) and isinstance(address[0], str | bytes):
        return (endpoint(address[0], address[1]),)
    if isinstance(address, str | bytes | os.PathLike) and (name := os.fsdecode(address)):
        return (Endpoint(name, None) if name.startswith("\0") else file_at(name),)
    return ()


def postgres_databases(dsn: str = "", overrides: Mapping[str, object] | None = None) -> tuple[Endpoint, ...]:
    """The databases that a PostgreSQL URL or keyword string may lead to, with libpq's defaults filled in."""
    given = _postgres_settings(dsn) | {
        "dbname" if name == "database" else name: ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in (overrides or {}).items()
        if name in ("host", "hostaddr", "port", "dbname", "database", "user", "service") and value
    }

    def setting(name: str, variable: str) -> str:
        return given.get(name) or os.environ.get(variable, "")

    if setting("service", "PGSERVICE") and not {"host", "port", "dbname"} <= given.keys():
        return ()  # The rest is in a file that only libpq reads.
    hosts = (setting("host", "PGHOST") or setting("hostaddr", "PGHOSTADDR")).split(",")
    ports = setting("port", "PGPORT").split(",")
    database = setting("dbname", "PGDATABASE") or setting("user", "PGUSER") or os.environ.get("USER", "postgres")
    return tuple(
        Endpoint("localhost" if host in _DEFAULT_SOCKET_FOLDERS else host_name(host), int(port or 5432), database)
        for host, port in zip(hosts, ports * len(hosts), strict=False)
        if not port or port.isdecimal()
    )


def _postgres_settings(dsn: str) -> dict[str, str]:
    """The keywords in a PostgreSQL URL or keyword string."""
    if "://" not in dsn:
        return {name: re.sub(r"\\(.)", r"\1", quoted or bare) for name, quoted, bare in _SETTING.findall(dsn)}
    # Not `urlsplit`, which refuses a list of hosts.
    location, _, query = dsn.partition("://")[2].partition("?")
    authority, _, database = location.partition("/")
    credentials, _, servers = authority.rpartition("@")
    pairs = [re.split(r":(?=\d*$)", server) for server in servers.split(",")]
    settings = {
        "user": credentials.partition(":")[0],
        "host": ",".join(pair[0] for pair in pairs),
        "port": ",".join("".join(pair[1:]) for pair in pairs),
        "dbname": database,
    }
    return {name: unquote(value) for name, value in settings.items() if value} | dict(parse_qsl(query))


def parse_address(text: str) -> tuple[Resource, ...]:
    """What a URL, a DSN or "host:port" stands for. Nothing, if the text is none of these."""
    scheme = text.partition("://")[0].partition("+")[0].lower() if "://" in text else None
    if scheme in ("postgres", "postgresql") or (scheme is None and _KEYWORD_DSN.search(text)):
        return postgres_databases(text)
    if scheme is None:
        found = _HOST_AND_PORT.fullmatch(text)
        return (endpoint(found[1], found[2]),) if found else ()
    try:
        url = urlsplit(text)
        port = url.port or _PORTS.get(scheme)
    except ValueError:
        return ()
    if scheme in ("sqlite", "duckdb", "file", "unix"):
        # In a database's URL the first slash ends the empty host, and a second one starts an absolute path.
        path = unquote(url.path[1:] if scheme in ("sqlite", "duckdb") else url.path).removeprefix("file:")
        return (file_at(path),) if path and path != ":memory:" and "\0" not in path else ()
    return (endpoint(url.hostname, port),) if url.hostname and port else ()
