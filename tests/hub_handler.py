"""What the stand-ins for Hugging Face's hub share."""

from http.server import BaseHTTPRequestHandler


class HubHandler(BaseHTTPRequestHandler):
    """A subclass's `do_HEAD` returns `answer(...)`. A GET is the same, with the body."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass
