"""What every request passes before its body is read: who sent it, how large it is, and whether there is room."""

import hashlib
import hmac
import ipaddress
import re
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deo_ray.distributed.serve.config import ServeConfig

OPEN_PATHS = ("/healthz", "/", "/static/page.js", "/static/page.css")
MAX_JSON_BYTES = 32 * 2**20
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"registry": self.registry, "namespace": "deo_ray"}
        ProcessCollector(**own)
        self.requests = Counter("requests", "Requests answered", ["route", "status"], **own)
        self.seconds = Histogram(
            "request_seconds", "Time to answer", ["route"], buckets=(0.01, 0.1, 0.3, 1, 3, 10, 30, 100, 300), **own
        )
        self.uploads = Gauge("uploads", "Uploads waiting or running", **own)
        self.scenes = Counter("job_scenes", "Scenes that jobs sent to a model", ["model", "status"], **own)


@dataclass
class Guard:
    app: ASGIApp
    config: ServeConfig
    token: str | None  # its digest
    metrics: Metrics
    uploads: int = 0

    def _refusal(self, scope: Scope, headers: Headers, limit: int, is_upload: bool) -> tuple[int, str] | None:
        if scope["path"] in OPEN_PATHS and scope["method"] in ("GET", "HEAD"):
            return None
        if self.token:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(token_digest(given.strip()), self.token):
                return 401, "this needs the server's token: Authorization: Bearer <DEO_RAY_TOKEN>"
        else:
            # A page on another site can reach loopback, directly or by pointing its own name here.
            host = headers.get("host", "")
            own_name = re.fullmatch(r"[\w.:\[\]-]+", host) and is_loopback(
                urlsplit(f"//{host}").hostname if "[" not in host else host[1:].partition("]")[0]
            )
            own_site = headers.get("origin", f"http://{host}") == f"http://{host}" and headers.get(
                "sec-fetch-site", "none"
            ) in ("none", "same-origin")
            if not (own_name and own_site and is_loopback((scope.get("client") or [None])[0])):
                return (
                    403,
                    "with no DEO_RAY_TOKEN set, only programs on this machine and the server's own page may call it",
                )
        if int(headers.get("content-length") or 0) > limit:
            return 413, f"the request is over the limit of {limit / 2**20:g} MB. Map large scenes with a job"
        if is_upload and self.uploads >= self.config.max_queue:
            return 503, f"{self.uploads} uploads are already waiting. Try again shortly"
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        is_upload = scope["method"] == "POST" and scope["path"].endswith("/map")
        limit = int(self.config.max_upload_mb * 2**20) if is_upload else MAX_JSON_BYTES
        received, status, start = 0, 500, time.monotonic()

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, f"the request is over the limit of {limit / 2**20:g} MB")
            return message

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        refusal = self._refusal(scope, Headers(scope=scope), limit, is_upload)
        app, queued = self.app, is_upload and not refusal
        if refusal:
            hints = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "2"}}
            app = JSONResponse({"detail": refusal[1]}, refusal[0], hints.get(refusal[0]))
        self.uploads += queued
        self.metrics.uploads.set(self.uploads)
        try:
            await app(scope, receive_within_limit, send_with_headers)
        finally:
            self.uploads -= queued
            self.metrics.uploads.set(self.uploads)
            route = getattr(scope.get("route"), "path", "other")
            self.metrics.requests.labels(route, status).inc()
            self.metrics.seconds.labels(route).observe(time.monotonic() - start)
