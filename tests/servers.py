"""Servers on loopback: S3, a proxy that makes it unreliable, and deo-ray's own."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(0.1)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def s3_server(folder):
    """SeaweedFS where it is installed, and otherwise moto. Gives the port."""
    ports = free_ports(8)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(ports[0])]
    if weed := shutil.which("weed"):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        command = [
            weed,
            "server",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3",
        ]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=100", "-s3.port.iceberg=0"]
        command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_for(lambda: is_listening(ports[0]), what="the S3 server")
        yield ports[0]
    finally:
        process.kill()
        process.wait()


@contextmanager
def local_cluster(log):
    """cluster/local.sh, on free ports. Gives its process id and its dashboard."""
    port, dashboard, agent = free_ports(3)
    options = [f"--port={port}", f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={agent}"]
    with (
        log.open("w") as output,
        TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        command = [Path(__file__).parents[1] / "cluster/local.sh", f"--temp-dir={folder}", *options]
        with subprocess.Popen(command, stdout=output, stderr=output) as head:
            try:
                wait_for(lambda: "--block" in log.read_text() or head.poll() is not None, 120, "the cluster")
                assert head.poll() is None, log.read_text()
                yield head.pid, f"http://127.0.0.1:{dashboard}"
            finally:
                head.terminate()


class FlakyProxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, "503", "cut" (half the body, then silence) or "hold" (no answer until
    released).
    """

    daemon_threads = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.faults, self.requests = lambda method, path: None, 0, []
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that are killed hang up in mid-request."""

    def fail_some_reads(self):
        """One read in three, by turns refused and cut."""
        turns = iter(range(10**9))
        self.fault = lambda method, _: {0: "503", 3: "cut"}.get(next(turns) % 6) if method == "GET" else None


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.server.faults += bool(fault)
        status, headers, content = 503, [], b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>"
        if fault == "hold":
            self.server.released.wait(120)
        elif fault != "503":
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            response = upstream.getresponse()
            status, headers, content = response.status, response.getheaders(), response.read()
            upstream.close()
        self.send_response_only(status)
        lengths = [value for key, value in headers if key.lower() == "content-length"]
        for key, value in headers:
            if key.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(key, value)
        self.send_header("Content-Length", lengths[0] if lengths else len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Server(httpx.Client):
    def processes(self, title=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if title in " ".join(child.cmdline()) else []
        return found

    def replicas(self, model):
        return self.processes(f"ServeReplica:deo-ray:model-{model}")

    def map(self, model, path, after=None, **fields):
        files = {name: (file.name, file.read_bytes()) for name, file in (("image", path), ("after", after)) if file}
        return self.post(f"/v1/models/{model}/map", files=files, data=fields)

    def finished(self, job_id):
        return wait_for(
            lambda: (job := self.get(f"/v1/jobs/{job_id}").json()).get("status") in ("done", "failed") and job,
            180,
            "the job's end",
        )


@contextmanager
def serving(log, models, *options, token=None):
    [port] = free_ports(1)
    command = [
        sys.executable,
        "-m",
        "deo_ray",
        "serve",
        *(f"{name}={url}" for name, url in models.items()),
        "--port",
        port,
        *options,
    ]
    with log.open("w") as output, Server(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as server:
        environment = os.environ | ({"DEO_RAY_TOKEN": token} if token else {})
        server.process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
        try:
            wait_for(lambda: "Serving" in log.read_text() or server.process.poll() is not None, 120, "the server")
            assert server.process.poll() is None, log.read_text()
            yield server
        finally:
            for process in [*server.processes(), server.process]:
                with suppress(psutil.Error):
                    process.kill()
