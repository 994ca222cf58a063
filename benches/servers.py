"""Throwaway servers on loopback: PostgreSQL, and MinIO behind a slow link."""

import asyncio
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

CONTROL = Path(__file__).resolve().parent.parent / "scripts" / "postgres"
# Nothing else may write or read while contenders are timed.
SETTINGS = ["shared_buffers=512MB", "max_wal_size=20GB", "checkpoint_timeout=1h", "autovacuum=off"]
# What has gone through a slow link, by method.
requests: Counter[bytes] = Counter()


def run(*command: str | Path, stdin: str | None = None) -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout.strip()


@dataclass
class Postgres:
    folder: Path
    port: int

    @property
    def url(self) -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def sql(self, script: str) -> str:
        return run("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", self.url, stdin=script)

    def walden(self, *arguments: str) -> list[str]:
        source = ["--source", self.url] if arguments[0] == "run" else []
        return ["walden", *arguments, *source, "--archive", str(self.folder / "archive"), "--json"]

    def require_tls(self) -> None:
        data = self.folder / "data"
        key = ["-newkey", "rsa:2048", "-nodes", "-keyout", str(data / "server.key")]
        run("openssl", "req", "-x509", "-subj", "/CN=bench", *key, "-out", data / "server.crt")
        (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 trust\n")
        run(CONTROL, "stop", self.folder, "fast")
        run(CONTROL, "start", self.folder, "ssl=on")

    def cpu_of_ended_sessions(self) -> float:
        """Linux adds a backend's time to the postmaster's account once the backend is gone."""
        pid = (self.folder / "data" / "postmaster.pid").read_text().split()[0]
        while self.sql("select 1 from pg_replication_slots where active"):
            time.sleep(0.05)
        time.sleep(0.2)
        fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def postgres() -> Iterator[Postgres]:
    with tempfile.TemporaryDirectory(prefix="walden-bench-") as folder:
        port = int(run(CONTROL, "start", folder, *SETTINGS))
        try:
            yield Postgres(Path(folder), port)
        finally:
            run(CONTROL, "stop", folder)


def listening_socket() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0))


@contextmanager
def minio(folder: Path, round_trip: float) -> Iterator[dict[str, str]]:
    """Gives the variables with which to reach its bucket, `lake`."""
    (folder / "lake").mkdir(parents=True)
    with listening_socket() as reserved:
        port = reserved.getsockname()[1]
    settings = {
        "MINIO_ROOT_USER": "walden",
        "MINIO_ROOT_PASSWORD": "walden-secret",
        "HOME": str(folder.parent),
    }
    offline = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    with subprocess.Popen(
        command, env=os.environ | settings | offline, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(300):
                with (
                    suppress(OSError),
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster"),
                ):
                    break
                time.sleep(0.1)
            yield {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{slow_link(port, round_trip / 2)}",
                "AWS_ALLOW_HTTP": "true",
                "AWS_REGION": "us-east-1",
                "AWS_ACCESS_KEY_ID": "walden",
                "AWS_SECRET_ACCESS_KEY": "walden-secret",
            }
        finally:
            server.terminate()


def slow_link(port: int, delay: float) -> int:
    """A port whose bytes reach `port` after `delay`, and come back after as long."""

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                requests.update(re.findall(rb"^([A-Z]+) /lake", data[:20]))
                loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener, limit=1 << 20)).serve_forever()

    listener = listening_socket()
    threading.Thread(target=asyncio.run, args=[serve()], daemon=True).start()
    return int(listener.getsockname()[1])
