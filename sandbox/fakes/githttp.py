"""Git's HTTP transport, for a loopback server that adds logins or faults of its own."""

import os
import subprocess
from pathlib import Path

from sandbox.fakes.httpd import Answer, Request


def respond(folder: Path, request: Request, protocol_0: bool = False) -> Answer:
    """Hand the request to `git http-backend`, for the repositories under `folder`."""
    path, _, query = request.path.partition("?")
    env = {
        "PATH": os.environ["PATH"],
        "GIT_PROJECT_ROOT": str(folder),
        "GIT_HTTP_EXPORT_ALL": "1",
        "GIT_PROTOCOL": "" if protocol_0 else request.headers.get("Git-Protocol", ""),
        "REQUEST_METHOD": request.method,
        "PATH_INFO": path,
        "QUERY_STRING": query,
        "CONTENT_TYPE": request.headers.get("Content-Type", ""),
        "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
    }
    output = subprocess.run(["git", "http-backend"], input=request.body, env=env, capture_output=True).stdout
    head, _, body = output.partition(b"\r\n\r\n")
    headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
    return Answer(int(headers.pop("Status", "200")[:3]), body, headers)
