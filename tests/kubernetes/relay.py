"""A client's link to the API server, which can be measured, dropped and blocked."""

import contextlib
import socket
import threading
import urllib.parse


class Relay:
    def __init__(self, namespace, listener=None):
        server = urllib.parse.urlsplit(namespace.cluster["server"])
        self.sent_bytes = 0
        self.blocked = False
        self._upstream = (server.hostname, server.port or 443)
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._lock = threading.Lock()
        self.kubeconfig = namespace.write_kubeconfig(
            namespace.kubeconfig.with_suffix(".relayed"),
            server=f"https://127.0.0.1:{self._listener.getsockname()[1]}{server.path}",
            **{"tls-server-name": namespace.cluster.get("tls-server-name", server.hostname)},
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def drop(self):
        """End every connection, and return whether there was one. Ending one side may end the other first."""
        with self._lock:
            sockets, self._sockets = self._sockets, []
        return sum(map(_hang_up, sockets)) > 0

    def close(self):
        _hang_up(self._listener)
        self._listener.close()
        self.drop()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.blocked:
                    near.close()
                    continue
                far = socket.create_connection(self._upstream)
                with self._lock:
                    self._sockets += (near, far)
                for ends in ((near, far, True), (far, near, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, counted):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                with self._lock:
                    self.sent_bytes += len(data) * counted
                sink.sendall(data)
        _hang_up(sink)


def _hang_up(stream):
    try:
        stream.shutdown(socket.SHUT_RDWR)
    except OSError:
        return False
    return True
