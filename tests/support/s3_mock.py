"""An in-memory S3 server on loopback that injects faults. Every write gets a random ETag, as under SSE-KMS."""

import secrets
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE_SIZE = 2
HTTP_DATE = "%a, %d %b %Y %H:%M:%S GMT"


class StoredObject(NamedTuple):
    body: bytes
    headers: dict[str, str]


class MockS3(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), S3RequestHandler)
        self.objects: dict[str, StoredObject] = {}  # by `/bucket/key`
        self.requests: list[tuple[str, str]] = []  # method and path
        self.faults: dict[str, list[str | None]] = {}  # by method, for its next requests
        self.latency = 0.0  # seconds

    def put_object(self, path, body, metadata=()):
        headers = {"ETag": f'"{secrets.token_hex(16)}"', "Last-Modified": time.strftime(HTTP_DATE, time.gmtime())}
        self.objects[path] = StoredObject(body, headers | dict(metadata))
        return headers["ETag"]


def make_error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), {}


class S3RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockS3

    def log_message(self, *_):
        pass

    def handle_request(self):
        url = urlsplit(self.path)
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, url.path))
        fault = faults.pop(0) if (faults := self.server.faults.get(self.command)) else None
        time.sleep(self.server.latency)
        if fault == "slow_down":
            status, body, headers = make_error(503, "SlowDown")
        elif self.command == "PUT":
            status, body, headers = self.write_object(url.path, content)
        elif "list-type" in url.query:
            status, body, headers = self.list_objects(url.path, dict(parse_qsl(url.query)))
        elif url.path in self.server.objects:
            status, body, headers = 200, *self.server.objects[url.path]
        else:
            status, body, headers = make_error(404, "NoSuchKey")
        self.close_connection = fault in ("lost_reply", "truncated_body")
        if fault == "timeout":
            self.rfile.read()  # until the client times out
        if fault in ("lost_reply", "timeout"):
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "truncated_body" else body)

    do_GET = do_HEAD = do_PUT = handle_request  # noqa: N815

    def write_object(self, path, content):
        etag = self.server.objects[path].headers["ETag"] if path in self.server.objects else None
        if (etag and "If-None-Match" in self.headers) or self.headers.get("If-Match", etag) != etag:
            return make_error(412, "PreconditionFailed")
        if source := self.headers.get("x-amz-copy-source"):
            content = self.server.objects[f"/{unquote(source)}"].body
        metadata = {name: value for name, value in self.headers.items() if name.lower().startswith("x-amz-meta-")}
        return 200, b"<CopyObjectResult/>" if source else b"", {"ETag": self.server.put_object(path, content, metadata)}

    def list_objects(self, bucket, query):
        paths = sorted(path for path in self.server.objects if path.startswith(f"{bucket}/{query.get('prefix', '')}"))
        stop = int(query.get("continuation-token", 0)) + PAGE_SIZE
        body = f"<IsTruncated>{str(stop < len(paths)).lower()}</IsTruncated>"
        body += f"<NextContinuationToken>{stop}</NextContinuationToken>"
        for path in paths[stop - PAGE_SIZE : stop]:
            content, headers = self.server.objects[path]
            body += f"<Contents><Key>{path.removeprefix(f'{bucket}/')}</Key><Size>{len(content)}</Size>"
            body += f"<ETag>{headers['ETag']}</ETag></Contents>"
        return 200, f"<ListBucketResult>{body}</ListBucketResult>".encode(), {}
