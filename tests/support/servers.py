"""Runs servers on loopback: a file server that fails on demand, stand-ins for the hub and Cloud Storage, and S3.

`python -m tests.support.servers FOLDER DELAY_SECONDS` serves a folder from a process of its own.
"""

import json
import re
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    """One request, which meets the server's fault for it or else gets the server's answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server = self.server
        address = urlsplit(self.path)
        self.name = unquote(address.path)
        self.query = address.query
        if self.name == "/.counts":
            return self.answer(200, json.dumps(server.take_counts()).encode())
        server.requests.append((self.path, self.headers))
        with server.counting():
            time.sleep(server.delay)
            self.fault = server.fault(self)
        if isinstance(self.fault, int):
            return self.answer(self.fault, f"No {self.path} for you".encode())
        if isinstance(self.fault, tuple):
            return self.answer(*self.fault)
        if self.fault in ("hang", "drop"):
            server.closing.wait(5 if self.fault == "hang" else 0)
            self.close_connection = True
            return None
        if self.fault == "page":
            return self.answer(200, b"<html>Log in</html>", {"Content-Type": "text/html"})
        return server.respond(self)

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=(), length=None):
        """Send a response. `length` announces a body that the caller sends itself."""
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body) if length is None else length, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, path, headers=None):
        """Send the requested range of a file, as well as the request's fault allows."""
        if not path.is_file():
            return self.answer(404)
        found = path.stat()
        status, start, stop = 200, 0, found.st_size
        headers = {"ETag": f'"{found.st_mtime_ns}-{found.st_size}"'} if headers is None else headers
        byte_range = self.headers.get("Range", "")
        if byte_range == "bytes=-1":
            byte_range = f"bytes={stop - 1}-{stop - 1}"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", byte_range)
        if wanted and self.fault != "no ranges":
            status, start, stop = 206, int(wanted[1]), min(stop, int(wanted[2]) + 1)
            if start >= stop:
                return self.answer(416)
            start = 0 if self.fault == "wrong range" else start
            stop = min(stop, start + 5000) if self.fault == "small ranges" else stop
            size = "*" if self.fault == "unknown size" else found.st_size
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self.answer(status, headers=headers, length=stop - start)
        if self.fault == "cut":
            stop = (start + stop) // 2
            self.close_connection = True
        self.server.sent.append(stop - start)
        if stop > start and self.command != "HEAD":
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)
        return None


class FileServer(ThreadingHTTPServer):
    """Serves the files of a folder by range, and lists no folders.

    `fault` is called with each request. It may return a status, a tuple of status, body and headers, or the name of
    a mishap.
    """

    request_queue_size = 128

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.delay = delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        self.requests = []
        self.sent = []
        self.most_at_once = 0
        self.closing = threading.Event()
        self._active = []
        self._connections = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def verify_request(self, request, address):
        self._connections.append(request)
        return True

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # A client may hang up.
            super().handle_error(request, address)

    @contextmanager
    def counting(self):
        """Count a request as in flight during this block."""
        self._active.append(None)
        self.most_at_once = max(self.most_at_once, len(self._active))
        yield
        self._active.pop()

    def take_counts(self):
        """Return the number of requests and the bytes of files sent since the last call."""
        counts = len(self.requests), sum(self.sent)
        self.requests = []
        self.sent = []
        return counts

    def fail(self, *faults):
        """Make the next requests meet these faults, one each."""
        waiting = list(reversed(faults))
        self.fault = lambda request: waiting.pop() if waiting else None

    def respond(self, request):
        """Answer a request that no fault has answered."""
        request.send_file(self.folder / request.name.lstrip("/"))


class Hub(FileServer):
    """Stands in for the hub, where each commit of `owner/model` is a folder.

    It redirects requests for files to `cdn` with the query `signature`, and gives listings in pages of two.
    """

    def __init__(self, folder, cdn):
        super().__init__(folder)
        self.cdn = cdn
        self.branches = {}
        self.hashes = {}
        self.signature = "Signature=hunter2"

    def respond(self, request):
        pattern = r"(?:/api/models)?/owner/([^/]+)/(revision|tree|resolve)/(refs/pr/\d+|[^/]+)/?(.*)"
        model, action, revision, name = re.fullmatch(pattern, request.name).groups()
        commit = self.branches.get(revision, revision)
        path = self.folder / commit / name
        if model not in ("model", "gated"):
            return request.answer(401)
        if not (self.folder / commit).is_dir():
            return request.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return request.answer(200, json.dumps({"sha": commit}).encode())
        if not path.exists():
            return request.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        if action == "tree":
            first, inside = int(request.query or 0), sorted(path.iterdir())
            link = {"Link": f'<{self.url}{request.name}?{first + 2}>; rel="next"'} if inside[first + 2 :] else {}
            entries = [self._entry(child, commit) for child in inside[first : first + 2]]
            return request.answer(200, json.dumps(entries).encode(), link)
        if model == "gated":
            return request.answer(403, headers={"X-Error-Code": "GatedRepo"})
        return request.answer(302, headers={"Location": f"{self.cdn.url}/{commit}/{name}?{self.signature}"})

    def _entry(self, path, commit):
        kind = "file" if path.is_file() else "directory"
        name = path.relative_to(self.folder / commit).as_posix()
        entry = {"type": kind, "path": name, "size": path.stat().st_size, "oid": f"{commit}{name}"}
        return entry | self.hashes.get(name, {})


class CloudStorage(FileServer):
    """Stands in for one bucket, with as much of Google's JSON API as reading takes.

    A file's generation is its time. An earlier generation of `NAME` is the file `NAME.GENERATION`.
    """

    def respond(self, request):
        query = {name: values[0] for name, values in parse_qs(request.query).items()}
        name = request.name.partition("/o/")[2]
        path = self.folder / name
        if not name:
            folder = self.folder / query.get("prefix", "")
            inside = sorted(folder.iterdir()) if folder.is_dir() else []
            prefixes = [f"{child.relative_to(self.folder)}/" for child in inside if child.is_dir()]
            listing = {"items": [self._entry(child) for child in inside if child.is_file()], "prefixes": prefixes}
            return request.answer(200, json.dumps({"kind": "storage#objects", **listing}).encode())
        if "generation" in query:
            path = self.folder / f"{name}.{query['generation']}"
        if not path.is_file():
            return request.answer(404)
        entry = self._entry(path) | {"name": name}
        entry["generation"] = query.get("generation", entry["generation"])
        if query.get("alt") != "media":
            return request.answer(200, json.dumps(entry).encode())
        if query.get("ifGenerationMatch") != entry["generation"]:
            return request.answer(412)
        return request.send_file(path, {"x-goog-generation": entry["generation"]})

    def _entry(self, path):
        found = path.stat()
        name = path.relative_to(self.folder).as_posix()
        return {"kind": "storage#object", "name": name, "size": found.st_size, "generation": str(found.st_mtime_ns)}


def cloud_storage_settings(endpoint):
    """Return the environment in which gcsfs talks to `endpoint` anonymously, and to nothing else."""
    options = json.dumps({"token": "anon", "endpoint_url": endpoint, "project": "none"})
    return {
        "FSSPEC_GS": options,
        "FSSPEC_GCS": options,
        "STORAGE_EMULATOR_HOST": endpoint,
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That would use gRPC, and not the endpoint.
    }


def s3_settings(endpoint):
    """Return the environment in which AWS's clients talk to `endpoint`, and to nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


@contextmanager
def s3_server():
    """Run moto's S3 server, and yield its endpoint."""
    from moto.server import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    class Quiet(WSGIRequestHandler):
        def log(self, *arguments):
            pass

    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True, request_handler=Quiet)
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


if __name__ == "__main__":
    with FileServer(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()  # This returns when the process that started the server closes the pipe.
