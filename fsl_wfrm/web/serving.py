"""The routes of `serve`."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fsl_wfrm.errors import DivergenceError, InputError
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import Label
from fsl_wfrm.inspection.listing import as_record
from fsl_wfrm.model.service import Overloaded, Service
from fsl_wfrm.version import __version__

SECONDS_TO_SEND = 30

_LATER = {"Retry-After": "1"}
_FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


class Guess(BaseModel):
    label: Label
    probability: float


class Row(BaseModel):
    path: str = Field(description="The request's `name`.")
    label: Label | None = Field(description="Null if the image is rejected.")
    probability: float = Field(description="That of the likeliest class.")
    familiarity: float | None = Field(None, description="Present if the server rejects images.")
    top: list[Guess] | None = Field(None, description="Present if `top_k` is above 1.")


class Health(BaseModel):
    status: str
    classes: list[Label]
    reject: float | None
    queued: int = Field(description="The requests under way.")


class Problem(BaseModel):
    detail: str


_PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        400: "The body is not a readable image.",
        408: "The body took too long to arrive.",
        413: "The body is too large.",
        415: "The body is a form.",
        503: "The queue is full.",
    }.items()
}


def application(
    service: Service, classes: Sequence[Label], reject: float | None, top_k: int, max_bytes: int
) -> FastAPI:
    app: FastAPI = FastAPIOffline(title="fsl-wfrm", version=__version__, redoc_url=None)
    app.add_middleware(_Lingering)
    ranks = Query(top_k, ge=1, description="How many classes to list.")

    @app.post(
        "/predict",
        response_model=Row,
        responses=_PROBLEMS,
        openapi_extra={"requestBody": {"required": True, "content": _FILE}},
    )
    async def predict(
        request: Request,
        name: Annotated[str, Query(description="Comes back as `path`.")] = "image",
        top_k: int = ranks,
    ) -> JSONResponse:
        """Label the image file that is the request's body."""
        _check_headers(request, max_bytes)
        try:
            with service.place():
                prediction = await service.classify(await _body(request, max_bytes), name)
        except Overloaded:
            busy = f"The server has {service.capacity} requests already. Try again shortly."
            raise HTTPException(503, busy, _LATER) from None
        except UnreadableImage as error:
            raise HTTPException(400, str(error)) from None
        except InputError as error:  # Memory ran out.
            raise HTTPException(503, str(error), _LATER) from None
        except DivergenceError as error:
            raise HTTPException(500, str(error)) from None
        return JSONResponse(as_record(prediction, classes, top_k, reject))

    @app.get("/health")
    async def health() -> Health:
        """Answers even when the queue is full."""
        return Health(status="ok", classes=list(classes), reject=reject, queued=service.held)

    @app.get("/", include_in_schema=False)
    async def front() -> RedirectResponse:
        return RedirectResponse("docs")

    return app


@dataclass
class _Lingering:
    """Discards the rest of a refused body after the answer is sent, and before it is ended.

    Otherwise a connection that is then closed is reset, and its client never learns the cause.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_more = scope.get("method") == "POST"
        deadline = asyncio.get_running_loop().time() + SECONDS_TO_SEND

        async def watch() -> Message:
            nonlocal has_more
            message = await receive()
            has_more = message.get("more_body", False)
            return message

        async def linger(message: Message) -> None:
            if has_more and message["type"] == "http.response.body":
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        while has_more:
                            await watch()
                message = {**message, "body": b""}
            await send(message)

        await self.app(scope, watch, linger)


def _check_headers(request: Request, max_bytes: int) -> None:
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HTTPException(
            415, "Send the image file as the body, not in a form: curl --data-binary @FILE."
        )
    _require_within(int(request.headers.get("content-length", 0)), max_bytes)


async def _body(request: Request, max_bytes: int) -> bytes:
    content = bytearray()
    try:
        async with asyncio.timeout(SECONDS_TO_SEND):  # A stalled client would keep its place.
            async for chunk in request.stream():
                content += chunk
                _require_within(len(content), max_bytes)
    except (TimeoutError, ClientDisconnect):
        late = f"The body did not arrive within {SECONDS_TO_SEND} seconds. Send it again."
        raise HTTPException(408, late, {"Connection": "close"}) from None
    return bytes(content)


def _require_within(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HTTPException(
            413,
            f"The body is larger than {max_bytes / 1e6:g} MB. Shrink the image, or start the "
            "server with a higher --max-megabytes.",
        )
