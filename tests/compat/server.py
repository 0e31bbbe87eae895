"""`dflash2 serve` on loopback, through its command line alone, so that any release can run it."""

import contextlib
import http.client
import io
import json
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from dflash2.cli import main


class Client:
    def __init__(self, port):
        self.port = port

    def post(self, path, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)


class _Announcement(io.StringIO):
    """Standard error, watched for the server's address."""

    def __init__(self):
        super().__init__()
        self.port = None
        self.over = threading.Event()

    def write(self, text):
        if not self.port and (found := re.search(r"http://127\.0\.0\.1:(\d+)", text)):
            self.port = int(found[1])
            self.over.set()
        return super().write(text)


def with_server(flags, visit):
    """Return `visit(client)`, called while the command runs in this process, which saves importing torch again."""
    announcement = _Announcement()

    def visit_and_stop():
        announcement.over.wait()
        assert announcement.port, announcement.getvalue()
        try:
            return visit(Client(announcement.port))
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        signal.signal(signal.SIGTERM, lambda *_: None)  # a server that crashed must not take the tests with it
        result = stack.enter_context(ThreadPoolExecutor(1)).submit(visit_and_stop)
        stack.callback(announcement.over.set)
        with contextlib.redirect_stderr(announcement):
            assert main(["serve", "--port=0", "--device=cpu", *map(str, flags)]) == 0, announcement.getvalue()
    return result.result()
