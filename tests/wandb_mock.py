"""As much of W&B's server as its client needs, on loopback. It keeps what it is sent."""

import gzip
import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_PUT(self):
        self.server.files[self.path] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.reply({})

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data or "{}")
        if self.server.is_dead():
            self.server.released.wait(120)
        elif refusal := self.server.refusal(self.path, body):
            self.reply({"errors": [{"message": refusal[1]}]}, refusal[0])
        elif self.path.endswith("/file_stream"):
            run = self.server.runs[self.path.split("/")[-2]]
            for name, chunk in body.get("files", {}).items():
                run.setdefault(name, []).extend(map(json.loads, chunk["content"]))
            run.update({"exitcode": body.get("exitcode", 0)} if body.get("complete") else {})
            self.reply({})
        else:
            self.reply({"data": self.server.answer(body.get("query", ""), body.get("variables") or {})})

    def reply(self, value, status=200):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.files, self.views = defaultdict(dict), {}, []
        self.dies_after = None  # this many finished runs
        self.refusals = {}  # an HTTP status for each request that holds these words
        self.deleted = {}  # an HTTP status for each id
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        pass  # a client that was given up on hangs up

    def is_dead(self):
        return self.dies_after is not None and sum("exitcode" in run for run in self.runs.values()) >= self.dies_after

    def refusal(self, path, body):
        if "upsertBucket" in body.get("query", "") and (name := body["variables"].get("name")) in self.deleted:
            return self.deleted[name], f"run {name} was previously created and deleted; try a new run name"
        return next(((code, "no") for words, code in self.refusals.items() if words in f"{path} {body}"), None)

    def answer(self, query, variables):
        entity = {"name": "team"}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            self.runs[name].update({key: value for key, value in variables.items() if value is not None})
            project = {"name": self.runs[name].get("project"), "entity": entity}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}, "inserted": True}}
        if "RunResumeStatus" in query:
            return {
                "model": {
                    "id": "p",
                    "name": variables["project"],
                    "entity": entity,
                    "bucket": self.resumed(variables["name"]),
                }
            }
        if "upsertView" in query:
            self.views.append(variables)
            return {"upsertView": {"view": {"id": "view", "name": variables["name"]}, "inserted": True}}
        if "createRunFiles" in query:
            files = [
                {"name": name, "uploadUrl": f"{self.url}/{variables['run']}/{name}"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "createArtifact(" in query:
            return {"createArtifact": {"artifact": {"id": "a", "state": "COMMITTED", "artifactSequence": {}}}}
        viewer = {"id": "u", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}
        return {
            "viewer": viewer,
            "serverInfo": {"features": []},
            "project": {"id": "p", "internalId": "p", "artifact": None},
        }

    def resumed(self, name):
        if not (history := self.runs.get(name, {}).get("wandb-history.jsonl")):
            return None
        return {
            "id": name,
            "name": name,
            "config": self.runs[name]["config"],
            "summaryMetrics": json.dumps(history[-1]),
            "historyTail": json.dumps([json.dumps(history[-1])]),
            "eventsTail": "[]",
            "historyLineCount": len(history),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
            "tags": [],
        }
