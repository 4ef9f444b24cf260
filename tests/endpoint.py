"""A scripted OpenAI-compatible server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def says(content, finish_reason="stop", **fields):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, **fields},
    }
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}


def calls(*pairs, content=None):
    """A reply that calls tools. Each pair is a name and its arguments, as a dict or as text."""
    texts = [(name, given if isinstance(given, str) else json.dumps(given)) for name, given in pairs]
    made = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": text}}
        for number, (name, text) in enumerate(texts)
    ]
    return says(content, "tool_calls", tool_calls=made)


def fails(status, message="no", **fields):
    return status, {"error": {"message": message, **fields}}


@contextmanager
def scripted(*answers):
    """Gives its URL and the requests that it has had. An answer may be a function of the request; the last repeats."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(body | {"authorization": self.headers["Authorization"]})
            answer = answers[min(len(requests), len(answers)) - 1]
            status, content = answer(body) if callable(answer) else answer
            data = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0.01")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
