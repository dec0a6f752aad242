"""A relay on loopback in front of the S3 server, which counts requests and bytes, and fails the chosen requests."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REFUSAL = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
FAILURE = b"<Error><Code>InternalError</Code><Message>The disk has failed</Message></Error>"


class Relay(ThreadingHTTPServer):
    """`fault` gets a request's number. It returns "before" or "after" to fail it, unseen by the server or not.

    With a `prefix`, it refuses whatever is not under that, as a bucket's policy may.
    """

    request_queue_size = 99

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.lock, self.endpoint = port, threading.Lock(), f"http://127.0.0.1:{self.server_port}"
        self.begin()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def begin(self, fault=lambda number: None, prefix=""):
        self.fault, self.prefix, self.requests, self.sent = fault, prefix, 0, 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with relay.lock:
            relay.requests += 1
            fault = relay.fault(relay.requests - 1)
        url = urlsplit(self.path)
        key = parse_qs(url.query).get("prefix", [unquote(url.path).removeprefix("/bucket").lstrip("/")])[0]
        if not key.startswith(relay.prefix):
            status, headers, data = 403, {}, REFUSAL * (self.command != "HEAD")
        elif fault != "before":
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", relay.port)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                status, headers, data = (reply := server.getresponse()).status, dict(reply.headers), reply.read()
        if fault:
            status, headers, data = 500, {}, FAILURE * (self.command != "HEAD")
        headers.pop("Transfer-Encoding", None)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with relay.lock:
            relay.sent += len(data)
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve
