"""A KServe v2 server with none of Triton's extensions, whose faults a test controls. Its model doubles."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class PlainServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"127.0.0.1:{self.server_port}"
        self.requests = 0
        self.is_ready = True
        self.before_answer = lambda number: 200  # runs for one request at a time, and returns its status
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        pages = {
            "/v2": {"name": "plain", "version": "1", "extensions": []},
            "/v2/models/double": {"name": "double", "inputs": [{"name": "X", "datatype": "FP32", "shape": [-1, 1]}]},
        }
        if self.server.is_ready:
            pages["/v2/models/double/ready"] = {}
        self._answer(200 if self.path in pages else 404, pages.get(self.path))

    def do_POST(self):
        (x,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
        with self.server.lock:
            self.server.requests += 1
            status = self.server.before_answer(self.server.requests)
        time.sleep(0.002)
        self._answer(status, {"outputs": [x | {"name": "Y", "data": [2 * value for value in x["data"]]}]})

    def _answer(self, status, document):
        body = json.dumps(document if status == 200 else {"error": f"refused with {status}"}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
