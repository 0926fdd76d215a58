"""A loopback server that the real W&B client can log to, resume from, publish to and take a sweep job from.

    with WandbServer() as server:
        subprocess.run(command, env=os.environ | server.environment)
        (run,) = server.runs.values()

It answers what the client asks and checks no schema, so it shows what was sent, not what W&B would draw.
"""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

ENTITY = "tester"
NO_EDGES = {"edges": []}


@dataclass
class ServedRun:
    fields: dict = field(default_factory=dict)  # displayName, groupName, project, tags, sweep, ...
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_code: int | None = None

    def column(self, name):
        return [row[name] for row in self.history if name in row]


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {
            "WANDB_BASE_URL": self.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_INIT_TIMEOUT": "120",  # a loaded machine is not an outage
            "WANDB_FINISH_TIMEOUT": "120",
            "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1",  # the client takes whole seconds only
            "WANDB_X_FILE_STREAM_RETRY_WAIT_MIN_SECONDS": "1",
            "WANDB_X_FILE_STREAM_RETRY_WAIT_MAX_SECONDS": "1",
        }
        self.runs = {}
        self.reports = []
        self.outage = None  # an HTTP status with which to answer everything
        self.refused = 0
        self.sweep_config = {}
        self.sweep_jobs = []  # the parameters of each job that is left to hand out
        self.wants_stopped = lambda run: False  # as by "Stop run", or by a sweep's early termination
        self.changed = threading.Condition()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def wait_until(self, condition):
        with self.changed:
            assert self.changed.wait_for(condition, timeout=120)

    def answer(self, path, body):
        if path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"]).group(1)
            asked = request.get("variables") or {}
            if len(asked.get("groupName") or "") > 128:
                return {"errors": [{"message": "invalid parameters: 128 limit exceeded for GroupName"}]}
            return {"data": self.graphql(operation, asked)}
        if path.endswith("/file_stream"):
            self.stream(run := self.runs[path.split("/")[-2]], json.loads(body))
            return {"stopped": self.wants_stopped(run)}
        if path.startswith("/upload/"):
            run_id, name = path.split("/", 3)[2:]
            self.runs[run_id].files[unquote(name)] = body
        return {}

    def stream(self, run, message):
        files = message.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            rows = [json.loads(line) for line in chunk["content"]]
            run.history[chunk["offset"] : chunk["offset"] + len(rows)] = rows
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        if message.get("complete"):
            run.exit_code = message["exitcode"]

    def graphql(self, operation, asked):
        match operation:
            case "Viewer" | "GetViewer" | "GetDefaultEntity":
                user = {"id": "1", "entity": ENTITY, "username": ENTITY, "name": ENTITY, "flags": "{}"}
                user |= {"email": None, "admin": False, "deletedAt": None}
                return {"viewer": user | {"teams": NO_EDGES, "apiKeys": NO_EDGES}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "UpsertBucket":
                return {"upsertBucket": self.upsert_run(asked)}
            case "RunResumeStatus":
                return {"model": project(asked["project"]) | {"bucket": self.resume_status(asked["name"])}}
            case "CreateRunFiles":
                folder = f"{self.url}/upload/{asked['run']}"
                files = [{"name": name, "uploadUrl": f"{folder}/{quote(name)}"} for name in asked["files"]]
                return {"createRunFiles": {"runID": asked["run"], "uploadHeaders": [], "files": files}}
            case "GetProjects":
                page = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
                return {"models": NO_EDGES | {"pageInfo": page}}
            case "CreateProject":
                return {"result": {"project": None, "model": None, "inserted": True}}
            case "upsertView":
                self.reports.append(asked | {"spec": json.loads(asked["spec"])})
                return {"upsertView": {"view": {"id": f"report{len(self.reports)}", "spec": asked["spec"]}}}
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": json.dumps(self.sweep_config), "runs": NO_EDGES}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "agent"}}}
            case "Heartbeat":
                return {"agentHeartbeat": {"commands": json.dumps(self.agent_commands(asked))}}
        return {}

    def upsert_run(self, asked):
        run_id = asked.get("name") or asked["id"]
        inserted = run_id not in self.runs
        run = self.runs.setdefault(run_id, ServedRun())
        run.fields |= {name: value for name, value in asked.items() if value is not None}
        if asked.get("config"):
            run.config = {name: entry["value"] for name, entry in json.loads(asked["config"]).items()}
        bucket = {"id": run_id, "name": run_id, "displayName": run.fields.get("displayName")}
        bucket |= {"project": project(run.fields["project"]), "historyLineCount": len(run.history)}
        return {"bucket": bucket, "inserted": inserted}

    def resume_status(self, run_id):
        if run_id not in self.runs:
            return None
        run = self.runs[run_id]
        return {
            "id": run_id,
            "name": run_id,
            "displayName": run.fields.get("displayName"),
            "config": run.fields.get("config", "{}"),
            "wandbConfig": json.dumps({"t": {}}),
            "tags": run.fields.get("tags", []),
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
        }

    def agent_commands(self, asked):
        if running := json.loads(asked["runState"]):
            unwanted = [x for x in running if x in self.runs and self.wants_stopped(self.runs[x])]
            return [{"type": "stop", "run_id": run_id} for run_id in unwanted]
        if not self.sweep_jobs:
            return []
        arguments = {name: {"value": value} for name, value in self.sweep_jobs.pop(0).items()}
        return [{"type": "run", "run_id": f"job{len(self.runs)}", "program": "", "args": arguments}]


def project(name):
    return {"id": "1", "name": name, "entity": {"id": "1", "name": ENTITY}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        server = self.server
        with server.changed:
            status = server.outage or 200
            server.refused += status != 200
            reply = json.dumps(server.answer(self.path, body) if status == 200 else {}).encode()
            server.changed.notify_all()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *arguments):
        """Keep the tests' output clean."""
