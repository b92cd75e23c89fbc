"""A mock OpenAI-compatible chat server with fault injection. Run as a program, it replaces `vllm serve`."""

import base64
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

API_KEY = "sk-canary-5d1e0c"
SHADES = range(12)
SERVE_COMMAND = f'exec "{sys.executable}" "{__file__}" "$@"'
CAPTION_TEMPLATE = (
    "A square in shade {} fills the frame from edge to edge. Its surface is flat and smooth, with no pattern. "
    "The light is even, suggesting that it was made in a studio. There is no text, and no person is in view."
)


def write_gray_images(directory):
    """Write one uniform image for each of `SHADES`. The server identifies an image by its shade."""
    directory.mkdir()
    for shade in SHADES:
        Image.new("RGB", (800, 400), (10 * shade,) * 3).save(directory / f"{shade}.png")
    return directory


def write_vllm_executable(environment, script):
    """Write the shell `script` as `bin/vllm` in the directory `environment`."""
    (environment / "bin").mkdir(parents=True, exist_ok=True)
    (environment / "bin/vllm").write_text(f"#!/bin/sh\n{script}")
    (environment / "bin/vllm").chmod(0o755)


class ChatServer(ThreadingHTTPServer):
    """`script(shade, attempt_index)` chooses the response to a caption request, and `probe()` that to a probe.

    Each returns a text, a (text, finish reason) pair, an HTTP status, raw bytes, "drop" or "hang". `script` may also
    return None for the default caption.
    """

    request_queue_size = 128

    def __init__(self, model="seer", port=0, key=None, host="127.0.0.1"):
        super().__init__((host, port), ChatRequestHandler)
        self.model, self.key, self.url = model, key, f"http://{host}:{self.server_port}/v1"
        self.script, self.probe = lambda shade, attempt_index: None, lambda: "A"
        self.requests = []  # request bodies, with each image's `shade` and `size`
        self.captioned_shades = []  # of the requests that got the default caption
        self.handler_errors = []  # exceptions in handler threads, which would not otherwise fail a test
        self.lock, self.release_event = threading.Lock(), threading.Event()
        self.in_flight_count = self.max_in_flight_count = 0

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # the client disconnected
            self.handler_errors.append(sys.exception())
            super().handle_error(request, client_address)


class ChatRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def send_error_body(self, status):
        """Send an error that contains the request's API key, as some gateways do."""
        self.send_body(
            status, {"error": {"message": f"request failed: {self.headers['Authorization']}", "code": status}}
        )

    def do_GET(self):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.send_error_body(401)
        if self.path != "/v1/models":
            return self.send_body(404, {"detail": "Not Found"})
        return self.send_body(200, {"data": [{"id": self.server.model, "max_model_len": 1000}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        url = body["messages"][0]["content"][0]["image_url"]["url"]
        image = Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,"))))
        if body["max_tokens"] == 1:
            return self.perform_action(server.probe())
        shade = round(image.getpixel((0, 0))[0] / 10)
        with server.lock:
            attempt_index = sum(request["shade"] == shade for request in server.requests)
            server.requests.append({**body, "shade": shade, "size": image.size})
            server.in_flight_count += 1
            server.max_in_flight_count = max(server.max_in_flight_count, server.in_flight_count)
        action = server.script(shade, attempt_index)
        with server.lock:
            server.in_flight_count -= 1
            server.captioned_shades += [shade] if action is None else []
        return self.perform_action(CAPTION_TEMPLATE.format(shade) if action is None else action)

    def perform_action(self, action):
        if action == "hang":
            self.server.release_event.wait(120)
        elif isinstance(action, int):
            self.send_error_body(action)
        elif isinstance(action, bytes):
            self.send_body(200, action)
        elif action != "drop":
            text, reason = action if isinstance(action, tuple) else (action, "stop")
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": reason}
            self.send_body(200, {"choices": [choice], "usage": {"prompt_tokens": 100}})


if __name__ == "__main__":
    options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))
    server = ChatServer(
        options["--served-model-name"], int(options["--port"]), os.environ.get("VLLM_API_KEY"), options["--host"]
    )
    subprocess.Popen(["sleep", "600"])  # vLLM also runs its engine in a child process
    first_hanging_shade = int(os.environ.get("FIRST_HANGING_SHADE", 99))

    def script(shade, attempt_index):
        if shade >= first_hanging_shade:
            return "hang"
        os.write(1, b"captioned %d\n" % shade)  # one write, since each request has its own thread
        return None

    server.script = script
    server.serve_forever()
