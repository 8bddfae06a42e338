"""Running the page of `label` until it is interrupted."""

import secrets
import signal
import socket
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn

from fsl_wfrm.fewshot.labelling.worker import Worker
from fsl_wfrm.web.hosting import address
from fsl_wfrm.web.label_routes import make_app

_ENDINGS = ("SIGTERM", "SIGHUP")
"""Windows has no SIGHUP, and under nohup it stays ignored."""


@contextmanager
def serving(worker: Worker, listener: socket.socket) -> Iterator[str]:
    """Yield the page's address. Another thread answers, and leaves this one free to work."""
    token = secrets.token_urlsafe(24)
    # It stops only once every request is answered, since an export cannot be cut short.
    server = uvicorn.Server(uvicorn.Config(make_app(worker, token), log_level="warning", ws="none"))
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    url = f"{address(listener)}/{token}/"
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def opened_in_browser(url: str, folder: Path) -> Iterator[None]:
    """By way of a private file, since other users can read a browser's command line."""
    path = folder / "open.html"
    path.unlink(missing_ok=True)
    path.touch(mode=0o600)
    path.write_text(
        f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">'
        f'<title>fsl-wfrm</title><a href="{url}">Open the page</a>\n'
    )
    # A browser that runs in the terminal would not return.
    threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def work_until_interrupted(worker: Worker) -> None:
    """Ctrl-C, SIGTERM and the closing of the terminal all end it, so that the model is saved."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for ending in signal.Signals:
            if ending.name in _ENDINGS and signal.getsignal(ending) == signal.SIG_DFL:
                signal.signal(ending, signal.default_int_handler)
                stack.callback(signal.signal, ending, signal.SIG_DFL)
        worker.run(threading.Event())
