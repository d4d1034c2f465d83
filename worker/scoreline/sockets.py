"""Create listening TCP sockets."""

import socket
from collections.abc import Callable

from scoreline.errors import SettingsError


def create_listener(
    host: str, port: int, option_names: str, validate_address: Callable[[str], None] = lambda address: None
) -> socket.socket:
    """Listen on `host:port`, or raise a `SettingsError` that tells the user to change `option_names`.

    `validate_address` is called with the resolved IP address before binding, and may raise to reject it.
    """
    try:
        # Prefer IPv4, which most clients use for a host name that resolves to both address families.
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(candidates, key=lambda candidate: candidate[0])
        validate_address(str(address[0]))
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise SettingsError(f"Cannot listen on {host}:{port}: {cause}. Choose another {option_names}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
