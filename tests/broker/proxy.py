"""A loopback TCP proxy, which simulates a DNS name or a load balancer in front of Redis."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


def copy_bytes(source, destination, rewrite=bytes):
    with suppress(OSError):
        while data := source.recv(65_536):
            destination.sendall(rewrite(data))
    with suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)


class ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as upstream:
            threading.Thread(target=copy_bytes, args=(self.request, upstream), daemon=True).start()
            copy_bytes(upstream, self.request, self.server.rewrite_reply)


@contextmanager
def run_proxy(target_port, rewrite_reply=bytes):
    """Yield the proxy. Changing its `target_port` affects new connections only."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        proxy.daemon_threads = True
        proxy.target_port, proxy.rewrite_reply = target_port, rewrite_reply
        proxy.url = f"redis://127.0.0.1:{proxy.server_address[1]}/0"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
