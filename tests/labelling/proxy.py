"""A loopback proxy in front of a test's labelling server that drops or stalls connections."""

import socket
import threading
from contextlib import contextmanager
from http.client import parse_headers
from socketserver import StreamRequestHandler, ThreadingTCPServer


class FaultyProxy(ThreadingTCPServer):
    """Applies the next item of `faults` to each request that changes labels.

    "request" forwards half of the request body, "reply" drops the whole reply, "reply_body" drops
    the end of the reply, and "stall" holds the request until `resume` is set.
    """

    daemon_threads = True
    request_queue_size = 32

    def __init__(self, upstream_address):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_address = upstream_address
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self.faults = []
        self.resume = threading.Event()


class _Handler(StreamRequestHandler):
    def handle(self):
        request_line = self.rfile.readline()
        if not request_line:  # an unused speculative connection
            return
        headers = parse_headers(self.rfile)
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        faults = self.server.faults
        fault = faults.pop(0) if faults and b"_answer" in request_line else None
        if fault == "stall":
            self.server.resume.wait()
        header_block = "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + "\r\n"
        with socket.create_connection(self.server.upstream_address) as upstream:
            upstream.sendall(request_line + header_block.encode())
            if fault == "request":
                upstream.sendall(body[: len(body) // 2])
                return
            upstream.sendall(body)
            with upstream.makefile("rb") as stream:
                reply = stream.read()
        if fault != "reply":
            self.wfile.write(reply[:-10] if fault == "reply_body" else reply)


@contextmanager
def run_proxy(server):
    with FaultyProxy(server.server_address) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.resume.set()
            proxy.shutdown()
            thread.join()
