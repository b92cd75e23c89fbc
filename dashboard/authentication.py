"""Token authentication: the printed URL carries the token, and later requests carry it in a cookie."""

import secrets

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp

MISSING_TOKEN_MESSAGE = "This dashboard needs its token. Open the full URL that `lexidet dashboard` printed.\n"


def matches_token(value: str, token: str) -> bool:
    """Compare `value` with `token` in constant time."""
    return secrets.compare_digest(value.encode(), token.encode())


class TokenMiddleware(BaseHTTPMiddleware):
    def __init__(self, app: ASGIApp, token: str) -> None:
        super().__init__(app)
        self.token = token

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        # Browsers share a host's cookies between its ports. This is the port in the browser, which SSH may forward.
        cookie_name = f"lexidet-token-{request.headers['host'].rpartition(':')[2]}"
        if matches_token(request.cookies.get(cookie_name, ""), self.token):
            return await call_next(request)
        if not matches_token(request.query_params.get("token", ""), self.token):
            return PlainTextResponse(MISSING_TOKEN_MESSAGE, 403)
        response = await call_next(request)
        response.set_cookie(cookie_name, self.token, httponly=True, samesite="lax")
        return response
