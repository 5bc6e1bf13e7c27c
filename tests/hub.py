"""A stand-in for the Hugging Face Hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

API = re.compile(r"/api/(model|dataset)s/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
FILE = re.compile(r"/(?:(dataset)s/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def commit_of(files):
    return hashlib.sha1(b"".join(name.encode() + content for name, content in sorted(files.items()))).hexdigest()


class StandInHub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}  # (kind, id) -> revision -> name -> bytes
        self.gated = set()
        self.downloads = []
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_standInToken",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def add(self, repo, files, kind="model", revision="main"):
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        self.repos.setdefault((kind, repo), {}).update({revision: files, commit_of(files): files})
        return commit_of(files)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self):
        url = urlsplit(self.path)
        self.form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        api, file = API.fullmatch(unquote(url.path)), FILE.fullmatch(unquote(url.path))
        if not api and not file:
            return self.fail(404, "EntryNotFound")
        kind, repo, action, revision, path = api.groups() if api else (*file.groups()[:2], "file", *file.groups()[2:])
        revisions = self.server.repos.get((kind or "model", repo))
        if revisions is None:
            return self.fail(401, "RepoNotFound")
        files = revisions.get(revision or "main")
        if files is None:
            return self.fail(404, "RevisionNotFound")
        if action == "file":
            return self.send_file(repo, files, path)
        if action in ("tree", "paths-info"):
            return self.send_entries(files, action, path, "recursive=true" in url.query.lower())
        siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
        return self.send(200, json.dumps({"id": repo, "sha": commit_of(files), "siblings": siblings}).encode())

    do_GET = do_HEAD = do_POST = answer

    def send_entries(self, files, action, folder, recursive):
        entries = {name: {"type": "file", "size": len(content)} for name, content in files.items()}
        entries |= {name.rpartition("/")[0]: {"type": "directory"} for name in files if "/" in name}
        if action == "paths-info":
            names = [name for name in self.form.get("paths", []) if name in entries]
        elif folder and entries.get(folder) != {"type": "directory"}:
            return self.fail(404, "EntryNotFound")
        else:
            names = [name for name in entries if name.startswith(folder) and name != folder]
            names = [name for name in names if recursive or name.rpartition("/")[0] == folder]
        return self.send(200, json.dumps([{"path": name, "oid": "0" * 40, **entries[name]} for name in names]).encode())

    def send_file(self, repo, files, name):
        if repo in self.server.gated:
            return self.fail(403, "GatedRepo")
        if name not in files:
            return self.fail(404, "EntryNotFound")
        content = files[name]
        headers = {"X-Repo-Commit": commit_of(files), "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if self.command == "GET":
            self.server.downloads.append(name)
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.send(206, content[int(wanted[1]) : int(wanted[2] or len(content)) + 1], headers)
        return self.send(200, content, headers)

    def fail(self, status, code):
        self.send(status, b"{}", {"X-Error-Code": code})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
