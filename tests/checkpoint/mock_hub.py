"""A hub on 127.0.0.1 that serves folders as repositories."""

import hashlib
import json
import math
import re
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" * 6 + "beef"
TOKEN = "hf_mock"


class Hub(ThreadingHTTPServer):
    """`requests` holds each one's method, path and bytes sent. `statuses` overrides by file.

    `busy` is a status and a count: each distinct request gets it that many times before its answer.
    A range that starts at or past `readable` is refused.
    """

    request_queue_size = 64

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.requests, self.statuses = root, [], {}
        self.down, self.ranges, self.lists = False, True, True
        self.busy, self.tries = (503, 0), Counter()
        self.readable = math.inf
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.down:
            return
        status, headers, body = self.answer()
        sent = body if self.command == "GET" else b""
        self.server.requests.append((self.command, self.path, len(sent)))
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(sent)

    do_HEAD = do_GET

    def listing(self, name):
        folder = self.server.root / name
        files = [path for path in folder.rglob("*") if path.is_file()]
        entries = [
            {
                "type": "file",
                "path": str(p.relative_to(folder)),
                "size": p.stat().st_size,
                "oid": "",
            }
            for p in files
        ]
        return 200, {}, json.dumps(entries).encode()

    def answer(self):
        request = (self.command, self.path, self.headers["Range"])
        status, times = self.server.busy
        self.server.tries[request] += 1
        if self.server.tries[request] <= times:
            return status, {}, b""
        tree = re.match(rf"/api/models/org/(\w+)/tree/{COMMIT}", self.path)
        if tree and self.server.lists:
            return self.listing(tree[1])
        match = re.fullmatch(r"(/cdn)?/org/(\w+)/resolve/(\w+)/(.+)", self.path)
        if not match:
            return 501, {}, b""
        redirected, name, revision, file = match.groups()
        folder, headers = self.server.root / name, {"X-Repo-Commit": COMMIT}
        if not folder.is_dir():
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if revision not in ("main", "v1", COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if file in self.server.statuses:
            return self.server.statuses[file], {}, b""
        if not (folder / file).is_file():
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        data = (folder / file).read_bytes()
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        if file.endswith(".safetensors") and not redirected:  # as the hub does for large files
            linked = {"X-Linked-Size": len(data), "Location": f"{self.server.url}/cdn{self.path}"}
            return 302, headers | linked, b""
        if self.server.ranges and (wanted := self.headers["Range"]):
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            if first >= self.server.readable:
                return 403, {}, b""
            return 206, headers, data[first : last + 1]
        return 200, headers, data

    def log_message(self, *arguments):
        pass
