"""LangSmith's API on loopback, for the real client.

Each request is checked against the published API description, if the data folder has it, and against a few rules
that the description leaves out: the shape of `dotted_order`, and timestamps within a day of now. What is wrong goes
into `problems`. `fail(status, "POST /runs")` makes matching requests fail.
"""

import json
import re
import threading
from datetime import UTC, datetime, timedelta
from email.parser import BytesParser
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit
from uuid import uuid4

from jsonschema import Draft202012Validator, FormatChecker
from langsmith import Client
from urllib3 import Retry

from tests.support.transcripts import DATA
from tests.support.waiting import PATIENCE

KEY = "loopback-key"
TENANT = str(uuid4())
_CLIENTS_OWN = {
    ("/api/v1/examples", "inline_s3_urls"),
    ("/api/v1/sessions/{session_id}", "limit"),
    ("/api/v1/datasets/{dataset_id}", "limit"),
}
"""Parameters that the client always adds, and the description does not list."""
_BOOLEANS = {"true": True, "false": False}


@cache
def description():
    path = DATA / "langsmith-openapi.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def violations(method, path, query, body):
    """How a request departs from the published description."""
    spec = description()
    routes = sorted(spec["paths"], key=lambda route: "{" in route)
    route = next((r for r in routes if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", r), path)), None)
    operation = spec["paths"].get(route, {}).get(method.lower())
    if operation is None or operation.get("deprecated"):
        return ["no such operation, or a deprecated one"]

    def errors(schema, value):
        validator = Draft202012Validator({**schema, "components": spec["components"]}, format_checker=FormatChecker())
        return [f"{error.json_path}: {error.message:.200}" for error in validator.iter_errors(value)]

    found = []
    parameters = {each["name"]: each for each in operation.get("parameters", ()) if each["in"] == "query"}
    for name, values in query.items():
        first = _BOOLEANS.get(values[0].lower(), int(values[0]) if values[0].isdigit() else values[0])
        if name not in parameters:
            found += [] if (route, name) in _CLIENTS_OWN else [f"unknown parameter {name}"]
        elif all(errors(parameters[name]["schema"], value) for value in (values, first)):
            found.append(f"bad parameter {name}={values}")
    found += [
        f"missing parameter {name}" for name, each in parameters.items() if each.get("required") and name not in query
    ]
    content = operation.get("requestBody", {}).get("content", {})
    if body is not None and "application/json" in content:
        found += errors(content["application/json"]["schema"], body)
    return found


class Refusal(Exception):
    pass


class LangSmith:
    def __init__(self):
        self.requests, self.problems, self._failures, self._clients = [], [], [], []
        self.datasets, self.examples, self.sessions, self.runs, self.feedback, self.comparisons = ({} for _ in range(6))
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.api_url = f"{self.url}/api/v1"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def client(self, api_key=KEY, **options):
        """It retries as the stock client does, but without the pauses."""
        retry = Retry(total=2, status_forcelist=[429, 500, 503], allowed_methods=None, raise_on_status=False)
        options = {"retry_config": retry, "timeout_ms": PATIENCE * 1000, "auto_batch_tracing": False, **options}
        self._clients.append(Client(self.api_url, api_key=api_key, web_url=self.url, **options))
        return self._clients[-1]

    def fail(self, status, matching="", *, skip=0, times=None, applied=False):
        """`applied` carries the request out first, as when only the reply is lost."""
        self._failures.append(
            {"status": status, "matching": matching, "skip": skip, "times": times, "applied": applied}
        )

    def recover(self):
        self._failures.clear()

    def close(self):
        while self._clients:
            self._clients.pop().cleanup()
        self._server.shutdown()
        self._server.server_close()

    def counts(self):
        tables = "datasets", "examples", "sessions", "runs", "feedback", "comparisons"
        return {name: len(getattr(self, name)) for name in tables}

    def trace(self, trace_id):
        return sorted(
            (r for r in self.runs.values() if r["trace_id"] == str(trace_id)), key=lambda r: r["dotted_order"]
        )

    def handle(self, method, path, query, body, headers):
        request = f"{method} {path.removeprefix('/api/v1')}"
        with self._lock:
            self.requests.append(request)
            if description():
                self.problems += [f"{request}: {problem}" for problem in violations(method, path, query, body)]
            if headers.get("x-api-key") != KEY and request != "GET /info":
                return 401, {"detail": "Invalid token"}
            failure = self._failure(request)
            try:
                if failure is None or failure["applied"]:
                    answer = self._answer(method, request.split("/")[1:], query, body)
            except Refusal as refusal:
                status, detail = refusal.args
                if status not in (404, 409):
                    self.problems.append(f"{request}: {detail}")
                return status, {"detail": detail}
            return (failure["status"], {"detail": "injected"}) if failure else (200, answer)

    def _failure(self, request):
        for failure in self._failures:
            if request.startswith(failure["matching"]) and failure["times"] != 0:
                if failure["skip"]:
                    failure["skip"] -= 1
                    continue
                failure["times"] = failure["times"] and failure["times"] - 1
                return failure
        return None

    def _answer(self, method, parts, query, body):
        match method, parts:
            case "GET", ["info"]:
                limits = {"use_multipart_endpoint": True, "size_limit": 100, "size_limit_bytes": 20 << 20}
                scaling = {"scale_up_qsize_trigger": 1000, "scale_up_nthreads_limit": 1, "scale_down_nempty_trigger": 4}
                flags = {"dataset_examples_multipart_enabled": True}
                return {"version": "0.16.0", "instance_flags": flags, "batch_ingest_config": limits | scaling}
            case "POST", ["datasets", "comparative"]:
                for id in body["experiment_ids"]:
                    _require(_get(self.sessions, id)["reference_dataset_id"] == body["reference_dataset_id"], "dataset")
                return _add(self.comparisons, body)
            case "POST", ["datasets" | "sessions" as table]:
                if any(row["name"] == body["name"] for row in getattr(self, table).values()):
                    raise Refusal(409, "exists")
                return _add(getattr(self, table), {"start_time": _now(), "reference_dataset_id": None, **body})
            case "POST" | "PATCH", ["platform", "datasets", dataset, "examples"]:
                for id, example in _gathered(body).items():
                    row = {**example, "id": id, "dataset_id": _get(self.datasets, dataset)["id"]}
                    _add(self.examples, row) if method == "POST" else _get(self.examples, id).update(row)
                return {"count": len(ids := list(_gathered(body))), "example_ids": ids, "as_of": _now()}
            case "POST", ["examples", "bulk"]:
                return [_add(self.examples, example) for example in body]
            case "POST", ["runs"]:
                return self._ingest([body], [])
            case "PATCH", ["runs", id]:
                return self._ingest([], [{**body, "id": id}])
            case "POST", ["runs", "batch"]:
                return self._ingest(body.get("post", []), body.get("patch", []))
            case "POST", ["runs", "multipart"]:
                events = [{k[len(e) :]: v for k, v in body.items() if k.startswith(e)} for e in ("post.", "patch.")]
                return self._ingest(*(list(_gathered(event).values()) for event in events))
            case "POST", ["api", "v2", "runs", "query"]:
                return self._query(body)
            case "POST", ["feedback"]:
                _require(_get(self.runs, body["run_id"])["session_id"] == body.get("session_id"), "session_id")
                return _add(self.feedback, body)
            case "GET", [table]:
                fields = {
                    "name": "name",
                    "id": "id",
                    "dataset": "dataset_id",
                    "session": "session_id",
                    "splits": "split",
                }
                wanted = {fields[name]: values for name, values in query.items() if name in fields}
                rows = [r for r in getattr(self, table).values() if all(r.get(k) in v for k, v in wanted.items())]
                offset, limit = (
                    int(query.get(name, [default])[0]) for name, default in (("offset", 0), ("limit", 100))
                )
                return rows[offset : offset + limit]
            case "GET", [table, id]:
                return _get(getattr(self, table), id)
            case "PATCH", [table, id]:
                (row := _get(getattr(self, table), id)).update({k: v for k, v in body.items() if v is not None})
                return row
            case "DELETE", ["sessions", id]:
                self.runs = {key: run for key, run in self.runs.items() if run["session_id"] != id}
                return self.sessions.pop(id)
        raise Refusal(400, "this server does not implement it")

    def _query(self, body):
        """Only the fields that were selected, a page at a time. Of filters it knows `metadata.key:"value"`."""
        key, _, value = body.get("filter", "").removeprefix("metadata.").partition(":")
        rows = [
            run | {"metadata": run["extra"]["metadata"], "run_type": run["run_type"].upper()}
            for run in self.runs.values()
            if run["session_id"] in body["project_ids"]
            and run["id"] in body.get("ids", [run["id"]])
            and run["trace_id"] == body.get("trace_id", run["trace_id"])
            and not (body.get("is_root") and run.get("parent_run_id"))
            and (not key or run["extra"]["metadata"].get(key) == json.loads(value))
        ]
        for row in rows:
            row["parent_run_ids"] = [part[22:] for part in row["dotted_order"].split(".")[:-1]]
        start = int(body.get("cursor", 0))
        end = start + min(body["page_size"], 5)
        items = [{k: v for k, v in row.items() if k.upper() in body["selects"]} for row in rows[start:end]]
        return {"items": items, "next_cursor": str(end) if end < len(rows) else None}

    def _ingest(self, posts, patches):
        if posts and not patches and all(run["id"] in self.runs for run in posts):
            raise Refusal(409, "already received")
        for run in posts:
            _check_run(run)
            if not run.get("session_id"):
                name = run.get("session_name") or "default"
                named = [row for row in self.sessions.values() if row["name"] == name]
                run["session_id"] = (named or [self._answer("POST", ["sessions"], {}, {"name": name})])[0]["id"]
            _get(self.sessions, run["session_id"])
            if run.get("reference_example_id"):
                _get(self.examples, run["reference_example_id"])
            _require(
                self.runs.get(run["id"], run)["dotted_order"] == run["dotted_order"], "a run was sent in two forms"
            )
            self.runs[run["id"]] = run
        for run in patches:
            _get(self.runs, run["id"]).update({key: value for key, value in run.items() if value is not None})
        return {}


def _check_run(run):
    places = [(part[:22], part[22:]) for part in run["dotted_order"].split(".")]
    times, ids = [datetime.strptime(time, "%Y%m%dT%H%M%S%fZ") for time, _ in places], [id for _, id in places]
    _require(times == sorted(times), "a child starts before its parent")
    _require((ids[0], ids[-1]) == (run["trace_id"], run["id"]), "dotted_order does not lead from the trace to the run")
    _require(ids[-2:-1] == [id for id in [run.get("parent_run_id")] if id], "dotted_order names another parent")
    _require(abs(datetime.fromisoformat(run["start_time"]) - datetime.now(UTC)) < timedelta(days=1), "too old or new")


def _require(condition, problem):
    if not condition:
        raise Refusal(422, problem)


def _now():
    return datetime.now(UTC).isoformat()


def _get(table, id):
    if id not in table:
        raise Refusal(404, "not found")
    return table[id]


def _add(table, body):
    row = {"id": str(uuid4()), "tenant_id": TENANT, "created_at": _now(), "modified_at": _now(), **body}
    if row["id"] in table:
        raise Refusal(409, "exists")
    table[row["id"]] = {"trace_id": None, **row}
    return row


def _gathered(parts):
    """Parts named `<id>` and `<id>.<field>`, as one object an id."""
    objects = {}
    for name, value in parts.items():
        id, _, field = name.partition(".")
        objects.setdefault(id, {}).update({field: value} if field else value)
    return objects


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        raw, kind = self.rfile.read(int(self.headers.get("content-length", 0))), self.headers.get("content-type", "")
        if kind.startswith("multipart"):
            form = BytesParser().parsebytes(f"content-type: {kind}\r\n\r\n".encode() + raw).get_payload()
            body = {
                p.get_param("name", header="content-disposition"): json.loads(p.get_payload(decode=True)) for p in form
            }
        else:
            body = json.loads(raw) if raw else None
        url = urlsplit(self.path)
        status, answer = self.server.owner.handle(self.command, url.path, parse_qs(url.query), body, self.headers)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PATCH = do_DELETE = do_POST

    def log_message(self, *_):
        pass
