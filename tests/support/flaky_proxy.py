"""A loopback proxy before the tests' MLflow server, which misbehaves to order."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextlib.contextmanager
def flaky_proxy(upstream):
    """Set `.fault` to None, an HTTP status, "hang", "refuse", "lose replies" or "no artifacts"."""
    state, stopping = SimpleNamespace(fault=None, faults=0), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), state.fault
            if fault == "no artifacts":
                fault = 403 if "artifacts" in self.path else None
            if fault == "lose replies" and "log-batch" not in self.path:
                fault = None
            state.faults += fault is not None
            if fault == "hang":
                stopping.wait()
            if fault in ("hang", "refuse"):
                return
            status, answer = fault, b"{}"
            if not isinstance(fault, int):
                with contextlib.closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as connection:
                    connection.request(
                        self.command, self.path, body, {"Content-Type": self.headers.get("Content-Type", "")}
                    )
                    response = connection.getresponse()
                    status, answer = response.status, response.read()
            if fault != "lose replies":
                self.send_response(status)
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

        do_GET = do_POST = do_PUT = relay

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield state
        finally:
            stopping.set()
            server.shutdown()
