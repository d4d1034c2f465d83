"""Authentication and cross-site request protection.

With a token configured, a request needs that bearer token or a session cookie. Without one, it must address the server
by a loopback name. Browser requests from other sites are rejected in both cases.
"""

import hmac
import ipaddress

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import cookie_parser
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scoreline.web.dashboard.index import STATIC_URL_PATH, build_index_response
from scoreline.web.schemas import Problem, build_json_response
from scoreline.web.sessions import SESSION_COOKIE, SESSION_URL_PATH, is_valid_session

TOKEN_VARIABLE = "SCORELINE_API_TOKEN"
# Static files are public too. This is an allowlist, so that a new route requires authentication by default.
_PUBLIC_PATHS = {"/openapi.json", "/healthz", "/readyz"}
# A cross-origin request with a custom header needs a CORS preflight, which this server never grants.
_CSRF_HEADER = "x-scoreline-page"
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'none'; frame-ancestors 'none'",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class AuthMiddleware:
    """Authorizes a request from its headers, before the body is read, and adds security headers to the response."""

    def __init__(self, app: ASGIApp, token: bytes | None, host: str) -> None:
        self._app = app
        self._token = token
        self._allowed_hosts = {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, error_response = scope["path"], None
        is_static = path.startswith(f"{STATIC_URL_PATH}/")
        if path not in _PUBLIC_PATHS and not is_static:
            headers = Headers(scope=scope)
            if self._token:
                error_response = _check_credentials(scope, headers, self._token)
            else:
                error_response = _check_host_and_origin(headers, self._allowed_hosts)
        if error_response and path == "/":  # index.html contains no data, and shows the sign-in form or the error
            error_response = build_index_response(error_response.status_code)

        async def send_with_security_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                response_headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    response_headers.setdefault(name, value)
                response_headers["cache-control"] = "no-cache" if is_static else "no-store"
            await send(message)

        await (error_response or self._app)(scope, receive, send_with_security_headers)


def _check_credentials(scope: Scope, headers: Headers, token: bytes) -> Response | None:
    """Return an error response, or None if the request has a valid bearer token or session cookie."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(credentials.strip(" ").encode("latin-1"), token):
        return None
    session = cookie_parser(headers.get("cookie", "")).get(SESSION_COOKIE, "")
    if scope["path"] == SESSION_URL_PATH or is_valid_session(session, token):
        # SameSite cookies are also sent from other ports and subdomains. GET is exempt from the CSRF header, because
        # links and downloads cannot set headers.
        is_allowed = _is_same_origin_fetch(headers) and (scope["method"] == "GET" or _CSRF_HEADER in headers)
        return None if is_allowed else _build_cross_site_error()
    problem = Problem(f"Send the server's {TOKEN_VARIABLE} in the header Authorization: Bearer TOKEN.")
    return build_json_response(problem, 401, {"WWW-Authenticate": "Bearer"})


def _check_host_and_origin(headers: Headers, allowed_hosts: set[str]) -> Response | None:
    """Return an error response, or None if the request is same-origin and addressed to a loopback or allowed host."""
    host = headers.get("host", "localhost").lower()
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # After DNS rebinding, another site's requests are same-origin, but their Host header still names that site.
    if hostname not in allowed_hosts and not is_loopback(hostname):
        problem = Problem(f"The Host header must be localhost or a loopback address, unless {TOKEN_VARIABLE} is set.")
        return build_json_response(problem, 403)
    origin_matches = "origin" not in headers or headers["origin"].lower().partition("://")[2] == host
    return None if origin_matches and _is_same_origin_fetch(headers) else _build_cross_site_error()


def _is_same_origin_fetch(headers: Headers) -> bool:
    return headers.get("sec-fetch-site", "none") in ("none", "same-origin")


def _build_cross_site_error() -> Response:
    return build_json_response(Problem("Cross-site requests are not allowed."), 403)
