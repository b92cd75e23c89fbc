"""Caption generation on OpenAI-compatible servers, with load balancing, retries and failover."""

import base64
import io
import itertools
import random
import threading
import time
from dataclasses import asdict
from typing import Any

from PIL import Image

from ...schemas.captions import REPETITION_PENALTY, CaptionResponse, SamplingParameters
from ...schemas.errors import LexidetError
from ...schemas.settings import CaptionSettings
from .openai_client import CaptionServerError, ChatClient, create_client

INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 60  # the delay doubles with each failure
MAX_TIMEOUT_COUNT = 2  # for one image, plus one for each additional server
TIMEOUT_COOLDOWN_FACTOR = 10  # a server that timed out is skipped for this many timeouts, so retries cost at most 10%
BAD_IMAGE_STATUS_CODES = (400, 413, 415, 422)
AMBIGUOUS_STATUS_CODES = (500, 501)  # vLLM also returns these for some bad requests
BAD_IMAGE_CONFIRMATION_COUNT = 3  # ambiguous errors after which the image, and not the server, counts as the cause


class RemoteCaptioner:
    """A thread-safe captioner that sends at most `caption.concurrency` concurrent requests to each server."""

    def __init__(self, settings: CaptionSettings) -> None:
        self.settings, self.servers = settings, [create_client(url, settings) for url in settings.servers]
        self.batch_size, self.concurrency = 1, settings.concurrency * len(self.servers)
        self.state_changed = threading.Condition()
        self.completed_count = 0  # successful requests
        self.outage_message: str | None = None
        for server in self.servers:
            self._wait_until_ready(server)

    def _wait_until_ready(self, server: ChatClient) -> None:
        for failure_count in itertools.count(1):
            try:
                self._validate_server(server)
                break
            except CaptionServerError as error:
                # A busy server gets all retries. An unreachable one gets two, since its address is probably wrong.
                retries = self.settings.retries if error.status else min(self.settings.retries, 2)
                if error.timed_out or not error.is_retryable or failure_count > retries:
                    raise LexidetError(str(error)) from None
                time.sleep(_compute_backoff_seconds(failure_count, error))

    def _validate_server(self, server: ChatClient) -> None:
        """Check that `server` accepts the API key, serves the model, and has the context length for a caption."""
        model_name, max_tokens = self.settings.model_name, self.settings.max_tokens
        match server.send_request("models"):
            case {"data": list(entries)}:
                models = {entry.get("id"): entry for entry in entries if isinstance(entry, dict)}
            case _:
                raise LexidetError(f"{server.url} does not list models as an OpenAI-compatible server would")
        if model_name not in models:
            available_models = ", ".join(map(str, models)) or "no model"
            raise LexidetError(f"{server.url} serves {available_models}, not {model_name}; set caption.model")
        match server.send_request("chat/completions", self._build_probe_request()), models[model_name]:
            case {"usage": {"prompt_tokens": int(prompt_token_count)}}, {"max_model_len": int(context_length)} if (
                prompt_token_count + max_tokens > context_length
            ):
                raise LexidetError(
                    f"{server.url} has a context length of {context_length} tokens, but an image and the prompt need "
                    f"{prompt_token_count} and the caption {max_tokens}; lower caption.image_size or caption.max_tokens"
                )

    def _build_probe_request(self) -> dict[str, Any]:
        gray_image = Image.new("RGB", (self.settings.image_size, self.settings.image_size), "grey")
        return {**self._build_request(gray_image, SamplingParameters.from_attempt(0)), "max_tokens": 1}

    def _build_request(self, image: Image.Image, sampling: SamplingParameters) -> dict[str, Any]:
        image.save(encoded := io.BytesIO(), "JPEG", quality=92, comment=b"")
        url = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": self.settings.prompt}]
        return {
            "model": self.settings.model_name,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": self.settings.max_tokens,
            "repetition_penalty": REPETITION_PENALTY,
            **asdict(sampling),
        }

    def __call__(self, images: list[Image.Image], sampling: SamplingParameters) -> list[CaptionResponse]:
        return [self._request_with_retries(self._build_request(image, sampling)) for image in images]

    def _request_with_retries(self, body: dict[str, Any]) -> CaptionResponse:
        failure_count = timeout_count = 0
        completed_count = self.completed_count
        extra_attempts = len(self.servers) - 1  # each unavailable server may consume one attempt
        attempt_counts = dict.fromkeys(self.servers, 0)  # of the servers that may still accept this request
        while True:
            server = self._acquire_server(attempt_counts)
            attempt_counts[server] += 1
            try:
                reply = self._attempt_request(server, body, is_last_attempt=failure_count >= self.settings.retries)
            except CaptionServerError as error:
                self._release_server(server, error)
                # If other requests succeeded meanwhile, the servers are overloaded and not down.
                if completed_count != self.completed_count and error.status not in AMBIGUOUS_STATUS_CODES:
                    failure_count = min(failure_count, self.settings.retries // 2)
                    completed_count = self.completed_count
                failure_count, timeout_count = failure_count + 1, timeout_count + error.timed_out
                is_exhausted = (
                    failure_count > self.settings.retries + extra_attempts
                    or timeout_count >= MAX_TIMEOUT_COUNT + extra_attempts
                )
                if not error.is_retryable:
                    del attempt_counts[server]
                if is_exhausted or not attempt_counts:
                    raise self._record_outage(error) from None
                with self.state_changed:
                    self.state_changed.wait_for(
                        lambda: self.outage_message, _compute_backoff_seconds(failure_count, error)
                    )
            else:
                self._release_server(server, None)
                return reply

    def _attempt_request(self, server: ChatClient, body: dict[str, Any], is_last_attempt: bool) -> CaptionResponse:
        """Send `body`. An error is attributed to its image only if the server then accepts the probe request."""
        attempt_count = 0
        while True:
            try:
                return server.request_completion(body)
            except CaptionServerError as error:
                if error.status not in BAD_IMAGE_STATUS_CODES + (AMBIGUOUS_STATUS_CODES if is_last_attempt else ()):
                    raise
                server.request_completion(self._build_probe_request())
                attempt_count += 1
                if error.status in BAD_IMAGE_STATUS_CODES or attempt_count == BAD_IMAGE_CONFIRMATION_COUNT:
                    return CaptionResponse("", error=f"the server{str(error).removeprefix(server.url)}")

    def _acquire_server(self, attempt_counts: dict[ChatClient, int]) -> ChatClient:
        """Reserve the server with the fewest attempts, then the lowest load, preferring those not in cooldown."""
        with self.state_changed:
            while not self.outage_message:
                healthy_servers = [server for server in attempt_counts if server.cooldown_until <= time.monotonic()]
                candidates = healthy_servers or [min(attempt_counts, key=lambda server: server.cooldown_until)]
                server = min(candidates, key=lambda server: (attempt_counts[server], server.in_flight_count))
                if server.in_flight_count < self.settings.concurrency:
                    server.in_flight_count += 1
                    return server
                self.state_changed.wait()
            raise LexidetError(self.outage_message)

    def _release_server(self, server: ChatClient, error: CaptionServerError | None) -> None:
        with self.state_changed:
            server.in_flight_count -= 1
            self.completed_count += not error
            server.consecutive_failures = server.consecutive_failures + 1 if error else 0
            cooldown_seconds = 0.0
            if error:
                cooldown_seconds = (
                    TIMEOUT_COOLDOWN_FACTOR * self.settings.timeout_seconds
                    if error.timed_out
                    else 2 * _compute_backoff_seconds(server.consecutive_failures, error)
                )
            server.cooldown_until = time.monotonic() + cooldown_seconds
            self.state_changed.notify_all()

    def _record_outage(self, error: CaptionServerError) -> LexidetError:
        """Prevent new requests, and return the error to raise. Requests in flight may still finish."""
        with self.state_changed:
            self.outage_message = (
                self.outage_message or f"{error}; the finished captions are kept, so fix the server and resume"
            )
            self.state_changed.notify_all()
            return LexidetError(self.outage_message)


def _compute_backoff_seconds(failure_count: int, error: CaptionServerError) -> float:
    """Return an exponential backoff, with jitter so that requests that failed together do not retry together."""
    delay_seconds = INITIAL_BACKOFF_SECONDS * 2 ** min(failure_count - 1, 16) * random.uniform(1, 1.5)
    return min(max(delay_seconds, error.retry_after_seconds), MAX_BACKOFF_SECONDS)
