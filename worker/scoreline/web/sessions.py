"""Dashboard sessions. A session is a timestamp signed with the API token, so servers that share the token accept it."""

import hashlib
import hmac
from datetime import UTC, datetime, timedelta

from fastapi import APIRouter, HTTPException, Request, Response
from itsdangerous import BadSignature, TimestampSigner
from msgspec import Struct

from scoreline.web.request_body import decode_json, limit_body_size
from scoreline.web.schemas import build_json_response

SESSION_COOKIE = "scoreline_session"
SESSION_URL_PATH = "/page/session"
# Long enough for one sign-in per working day.
_SESSION_MAX_AGE = timedelta(hours=12)
_MAX_SIGN_IN_BYTES = 1_000_000


class _SignInRequest(Struct):
    token: str


def create_session(token: bytes) -> str:
    return _create_signer(token).sign("dashboard").decode()


def is_valid_session(session: str, token: bytes) -> bool:
    try:
        # `max_age` would also reject a future timestamp, which clock skew between two servers can produce.
        _, signed_at = _create_signer(token).unsign(session, return_timestamp=True)
    except BadSignature:
        return False
    return datetime.now(UTC) - signed_at < _SESSION_MAX_AGE


def create_session_router(token: bytes | None) -> APIRouter:
    router = APIRouter()

    @router.get("/session")
    async def get_session(request: Request) -> Response:
        signed_in = token is not None and is_valid_session(request.cookies.get(SESSION_COOKIE, ""), token)
        return build_json_response({"signed_in": signed_in, "needs_token": token is not None})

    @router.post("/session")
    async def sign_in(request: Request) -> Response:
        body = await limit_body_size(request, _MAX_SIGN_IN_BYTES, "Send only the token.").body()
        submitted_token = decode_json(body, _SignInRequest).token
        if not token or not hmac.compare_digest(submitted_token.strip().encode(errors="replace"), token):
            raise HTTPException(401, "The token is incorrect.", {"WWW-Authenticate": "Bearer"})
        response = Response(status_code=204)
        response.set_cookie(
            SESSION_COOKIE,
            create_session(token),
            max_age=int(_SESSION_MAX_AGE.total_seconds()),
            httponly=True,
            samesite="strict",
            secure=request.headers.get("origin", "").startswith("https:"),  # a proxy may terminate TLS
        )
        return response

    @router.delete("/session")
    async def sign_out() -> Response:
        response = Response(status_code=204)
        response.delete_cookie(SESSION_COOKIE, httponly=True, samesite="strict")
        return response

    return router


def _create_signer(token: bytes) -> TimestampSigner:
    return TimestampSigner(token, salt=SESSION_COOKIE, key_derivation="hmac", digest_method=hashlib.sha256)
