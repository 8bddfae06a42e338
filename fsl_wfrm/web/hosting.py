"""Running an application on a port. Only `run` needs the `web` extra."""

import socket
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from fsl_wfrm.errors import InputError, require_integer

_PACKAGES = ("fastapi", "fastapi_offline", "uvicorn")
_SECONDS_TO_FINISH = 30


def require_web(command: str) -> None:
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise InputError(
            f"`{command}` needs {', '.join(missing)}. Install the `web` extra: run "
            "pip install '.[web]' in the project's folder."
        )


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any that is free."""
    require_integer("--port", port, 0, 65535)
    if not host:  # To the system, that is every interface.
        raise InputError("--host is empty. Give 127.0.0.1, or 0.0.0.0 for every interface.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise InputError(
            f"Cannot listen on port {port} of {host}. Choose another --port, or check the "
            f"host. ({error})"
        ) from error
    # Otherwise an answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: Any, listener: socket.socket) -> None:
    """Until Ctrl-C or SIGTERM, after which the requests under way are answered."""
    import uvicorn

    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
