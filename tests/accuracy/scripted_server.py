"""A loopback chat server that goes wrong on request, as a real one cannot be made to."""

import contextlib
import json
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm_ascend_vit.tools.server import HOST

REFUSE, BREAK_OFF, HANG = object(), object(), object()


class ScriptedServer(ThreadingHTTPServer):
    def __init__(self, script):
        super().__init__((HOST, 0), _Handler)
        self.script = script
        self.url = f"http://{HOST}:{self.server_port}"
        self.asked, self.closing = threading.Event(), threading.Event()


@contextlib.contextmanager
def scripted(script):
    """`script` maps a question to its answer, or to REFUSE, BREAK_OFF or HANG."""
    with ScriptedServer(script) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(json.dumps({"data": [{"id": "scripted"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.script[request["messages"][0]["content"][-1]["text"]]
        self.server.asked.set()
        if answer is HANG:
            self.server.closing.wait(600)
        elif answer is REFUSE:
            self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR)
        elif not request["stream"]:
            self._send(json.dumps({"choices": [{"message": {"content": answer}}]}))
        elif answer is BREAK_OFF:  # as vLLM does when its engine dies: the status is already 200
            self._stream({"choices": [{"delta": {"content": "4"}}]}, {"error": {"message": "EngineCore died"}})
        else:
            usage = {"prompt_tokens": 20, "completion_tokens": 2}
            self._stream({"choices": [{"delta": {"content": answer}}]}, {"choices": [], "usage": usage})

    def _stream(self, *chunks):
        self._send("".join(f"data: {text}\n\n" for text in [*map(json.dumps, chunks), "[DONE]"]))

    def _send(self, text):
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
