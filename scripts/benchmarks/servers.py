"""Starting a server on loopback, and streaming from it with a client that costs little."""

import http.client
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ZEROPOINT = [sys.executable, "-m", "zeropoint", "serve"]


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    @contextmanager
    def ask(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        """The response to a GET, or to a POST of `body`. Leaving the block disconnects."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with closing(self.connect()) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("GET" if body is None else "POST", path, data, headers)
            with connection.getresponse() as response:
                yield response

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port)

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split("VmRSS:")[1].split()[0])


def events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    assert response.status == 200, response.read()
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


@contextmanager
def started(command: Sequence[Any], **options: Any) -> Iterator[Server]:
    """Run a command that takes `--port`, from when its /health answers until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*map(str, command), "--port", str(port)], **options) as process:
        try:
            server = Server(process, port)
            while not _is_healthy(server):
                assert process.poll() is None, f"{command[0]} ended with {process.returncode}."
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def _is_healthy(server: Server) -> bool:
    with suppress(OSError), server.ask("/health") as response:
        return response.status == 200
    return False
