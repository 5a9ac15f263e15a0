"""Access control for the web server: loopback only, or token authentication."""

import re
from hmac import compare_digest
from urllib.parse import urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rtacoustic.errors import InputError
from rtacoustic.transport.access import is_loopback

TOKEN_VARIABLE = "RTACOUSTIC_WEB_TOKEN"

_TOKEN_COMMAND = f"export {TOKEN_VARIABLE}=$(openssl rand -hex 16)"
_COOKIE_MAX_AGE_S = 365 * 86400
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; media-src blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",  # another site cannot play a clip
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "private, no-cache",
}


def check_access(host: str, token: str | None) -> None:
    """Raise InputError if `host` is not loopback and `token` is None, or if `token` is invalid."""
    if token is None and not is_loopback(host):
        raise InputError(
            f"--host '{host}' would allow unauthenticated access; first {_TOKEN_COMMAND}"
        )
    if token is not None and not re.fullmatch(r"[\w.~+/=-]{16,256}", token, re.ASCII):
        raise InputError(
            f"{TOKEN_VARIABLE} must be 16 to 256 letters and digits; try {_TOKEN_COMMAND}"
        )


class AccessMiddleware:
    """ASGI middleware that requires `token` or, if it is None, a loopback Host header.

    The Host check prevents DNS rebinding: another site can resolve its name to 127.0.0.1, but
    cannot change that header.
    """

    def __init__(self, app: ASGIApp, token: str | None, port: int) -> None:
        self._app, self._token = app, token
        self._cookie_name = f"rtacoustic_{port}"  # browsers share a host's cookies among its ports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        handler = self._intercept_request(Request(scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return a rejection or a redirect, or None to pass `request` to the application."""
        if request.method not in ("GET", "HEAD") and _is_cross_origin(request):
            return PlainTextResponse("Only this server's own pages may write.\n", 403)
        if self._token is None:
            if is_loopback(re.sub(r":\d+$", "", request.headers.get("host", ""))):
                return None
            return PlainTextResponse(
                f"Use the name localhost, or start with {TOKEN_VARIABLE} set.\n", 400
            )
        if self._is_valid_token(request.query_params.get("token", "").replace(" ", "+")):
            if request.scope["path"] not in ("/", "/review.html"):
                return None
            # The redirect removes the token from the address bar.
            query = urlencode([p for p in request.query_params.multi_items() if p[0] != "token"])
            response = RedirectResponse(f".{request.scope['path']}?{query}".rstrip("?"), 303)
            response.set_cookie(self._cookie_name, self._token, _COOKIE_MAX_AGE_S, httponly=True)
            return response
        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_valid_token(bearer_token) or self._is_valid_token(
            request.cookies.get(self._cookie_name, "")
        ):
            return None
        hint = f"Add ?token= and the value of {TOKEN_VARIABLE} to the address.\n"
        return PlainTextResponse(hint, 401, {"www-authenticate": "Bearer"})

    def _is_valid_token(self, candidate: str) -> bool:
        return candidate.isascii() and compare_digest(candidate, self._token or "")


def _is_cross_origin(request: Request) -> bool:
    """Return whether a browser sent `request` for another origin, such as another local port."""
    if site := request.headers.get("sec-fetch-site"):
        return site != "same-origin"
    # Browsers omit that header on plain HTTP, except to loopback. Other clients send neither.
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
