"""The dashboard's HTML entry point. Its scripts render every view, and insert user data only as text nodes."""

from pathlib import Path

from starlette.responses import HTMLResponse, Response

STATIC_URL_PATH = "/static"
STATIC_DIRECTORY = Path(__file__).with_name("static")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def build_index_response(status_code: int = 200) -> Response:
    headers = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY}
    if status_code == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return HTMLResponse((STATIC_DIRECTORY / "index.html").read_bytes(), status_code, headers)
