"""An HTTP client for one server with an OpenAI-compatible chat API, such as vLLM."""

import os
from dataclasses import dataclass, field
from typing import Any

import httpx

from ...schemas.captions import CaptionResponse
from ...schemas.errors import LexidetError
from ...schemas.settings import CaptionSettings
from ...schemas.settings.caption import API_KEY_VARIABLE

CONNECT_TIMEOUT_SECONDS, LIST_MODELS_TIMEOUT_SECONDS = 10, 30
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
RETRYABLE_STATUS_CODES = (408, 409, 425, 429)


class CaptionServerError(LexidetError):
    def __init__(self, message: str, status: int = 0, retry_after_seconds: float = 0, timed_out: bool = False) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status code, or 0 if there was no valid response
        self.retry_after_seconds, self.timed_out = retry_after_seconds, timed_out

    @property
    def is_retryable(self) -> bool:
        return self.status == 0 or self.status in RETRYABLE_STATUS_CODES or self.status >= 500


@dataclass(eq=False)
class ChatClient:
    """A connection to one server, with its load and failure state."""

    url: str
    http_client: httpx.Client
    api_key: str = field(repr=False)
    timeout_seconds: float  # of a completion request
    in_flight_count: int = 0
    consecutive_failures: int = 0
    cooldown_until: float = 0  # in `time.monotonic()` seconds

    def send_request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body` to `path`, or GET it, and return the JSON. Errors omit causes, which may contain the API key."""
        timeout_seconds = self.timeout_seconds if body else min(self.timeout_seconds, LIST_MODELS_TIMEOUT_SECONDS)
        timeout = httpx.Timeout(timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS)
        try:
            response = self.http_client.request(
                "POST" if body else "GET", f"{self.url}/{path}", json=body, timeout=timeout
            )
            if response.is_success:
                return response.json()
        except httpx.ReadTimeout, httpx.WriteTimeout:
            raise self.create_error(f"timed out after {timeout_seconds:g} s", timed_out=True) from None
        except httpx.HTTPError as error:
            raise self.create_error(f"cannot be reached: {error}") from None
        except ValueError:
            raise self.create_error("returned a response that is not JSON") from None
        status, retry_after_header = response.status_code, response.headers.get("retry-after", "")
        detail = (
            f"; put its API key in {API_KEY_VARIABLE}"
            if status in (401, 403)
            else f": {_extract_error_message(response)}"
        )
        raise self.create_error(
            f"returned HTTP {status}{detail}",
            status=status,
            retry_after_seconds=int(retry_after_header) if retry_after_header.isdecimal() else 0,
        )

    def create_error(self, message: str, **details: Any) -> CaptionServerError:
        if self.api_key:  # some gateways echo the request's headers
            message = message.replace(self.api_key, "[key]")
        return CaptionServerError(f"{self.url} {' '.join(message.split())[:300]}", **details)

    def request_completion(self, body: dict[str, Any]) -> CaptionResponse:
        payload = self.send_request("chat/completions", body)
        match payload:
            case {"choices": [{"message": dict(message), **choice}, *_]} if isinstance(
                text := message.get("content") or "", str
            ) and choice.get("finish_reason") not in ("abort", "error"):
                text = text.encode(errors="replace").decode()  # JSON allows lone surrogates, and Parquet does not
                return CaptionResponse(text, choice.get("finish_reason") == "length")
        raise self.create_error("returned no finished completion")


def _extract_error_message(response: httpx.Response) -> str:
    try:
        payload = response.json()
    except ValueError:
        return response.text
    match payload:
        case {"error": {"message": message}} | {"message": message}:  # older servers do not nest it
            return str(message)
    return response.text


def create_client(url: str, settings: CaptionSettings) -> ChatClient:
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (api_key.isascii() and api_key.isprintable()):
        raise LexidetError(f"{API_KEY_VARIABLE} contains characters that are invalid in an HTTP header")
    http_client = httpx.Client(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # vLLM closes idle connections after 5 s
        trust_env=httpx.URL(url).host not in LOOPBACK_HOSTS,  # loopback requests do not use a proxy
    )
    return ChatClient(url, http_client, api_key, settings.timeout_seconds)
