"""The HTTP calls, and the server that holds them and the page."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import gradio as gr
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from snakeclef.console import say
from snakeclef.deploy.identify import Identifier
from snakeclef.deploy.web import page
from snakeclef.deploy.web.service import MOST_BYTES, Service, Upload
from snakeclef.errors import InputError, RunError

# Gradio's other routes store uploads, and serve or fetch files.
OPEN_PATHS = re.compile(r"/(identify(\.csv|\.html)?|config|theme\.css|favicon\.ico|(assets|static|svelte)/.*)?")
EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}
OWN_ORIGIN_ONLY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


def serve(identifier: Identifier, host: str, port: int) -> None:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Name another --host or --port.") from None
    with listener, suppress(KeyboardInterrupt):
        server = uvicorn.Server(uvicorn.Config(create_app(identifier), log_level="warning"))
        say(f"Open {addresses(*listener.getsockname()[:2])} in a browser. Ctrl-C stops it.")
        server.run([listener])


def addresses(host: str, port: int) -> str:
    """0.0.0.0 stands for all of this computer's addresses, and a phone cannot open it."""
    own = EVERY_ADDRESS.get(host, f"[{host}]" if ":" in host else host)
    elsewhere = f" (from another device, http://{socket.gethostname()}:{port})" if host in EVERY_ADDRESS else ""
    return f"http://{own}:{port}{elsewhere}"


def create_app(identifier: Identifier) -> FastAPI:
    app, service = FastAPI(openapi_url=None), Service(identifier)
    # One request at a time, in the order of arrival: a network's hooks are shared by all its callers.
    worker = ThreadPoolExecutor(1)

    def add_call(path: str, answer: Callable[[list[Upload], dict[str, str]], Response]) -> None:
        @app.post(path)
        async def call(request: Request) -> Response:
            async with request.form() as form:  # Its temporary files have no name, and end with the block.
                parts = form.multi_items()
                uploads = [
                    Upload(part.filename or name, part.file) for name, part in parts if not isinstance(part, str)
                ]
                metadata = {name: part for name, part in parts if isinstance(part, str)}
                if not uploads:
                    return _refusal(400, "Add a photo, as a file in a multipart form.")
                try:
                    return await asyncio.wrap_future(worker.submit(answer, uploads, metadata))
                except RunError as error:
                    return _refusal(400 if isinstance(error, InputError) else 500, str(error))

    def as_html(uploads: list[Upload], metadata: dict[str, str]) -> Response:
        return HTMLResponse(page.result(identifier.bundle, metadata, *service.explain(uploads, metadata)))

    add_call("/identify", lambda *asked: JSONResponse(service.identify(*asked)))
    add_call("/identify.csv", lambda *asked: Response(service.identify_each(*asked), media_type="text/csv"))
    add_call("/identify.html", as_html)

    @app.middleware("http")
    async def guard(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        if not OPEN_PATHS.fullmatch(request.scope["path"]):
            return _refusal(404, "There is no such page.")
        if "transfer-encoding" in request.headers:
            return _refusal(411, "Send the request with a Content-Length.")
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            return _refusal(413, f"That is over the limit of {MOST_BYTES // 10**6} MB. Send fewer or smaller photos.")
        response = await proceed(request)
        response.headers["Content-Security-Policy"] = OWN_ORIGIN_ONLY
        return response

    gr.mount_gradio_app(
        app, page.create_page(identifier), "/", theme=page.THEME, css_paths=page.STYLE,
        footer_links=[], run_history=False, ssr_mode=False, mcp_server=False, pwa=False,
    )  # fmt: skip
    return app


def _refusal(status: int, message: str) -> Response:
    return JSONResponse({"detail": message}, status)
