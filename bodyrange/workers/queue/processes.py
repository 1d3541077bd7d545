"""Child processes: the workers, and the private Redis server of ``bodyrange serve``.

This module imports nothing slow, so that the children can start while the API is still loading.
"""

import fcntl
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from bodyrange.errors import BodyrangeError
from bodyrange.settings import Settings
from bodyrange.workers.runtime import run_periodically

log = logging.getLogger(__name__)

ChildProcess = subprocess.Popen[bytes]
MAX_SOCKET_PATH_BYTES = 100
_REDIS_INSTALL_HINT = "install Redis (apt-get install redis-server) or set BODYRANGE_REDIS_URL"


def spawn_child(
    command: list[str], environment: Mapping[str, str] | None = None, inherited_fds: Sequence[int] = ()
) -> ChildProcess:
    """Start ``command`` in a new session, so that Ctrl+C does not reach it. It dies with the calling thread.

    The child gets ``environment`` (by default this process's) and the descriptors ``inherited_fds``.
    """
    wrapper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("pdeathsig.py")), str(os.getpid())]
    return subprocess.Popen(
        wrapper + command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=inherited_fds,
        start_new_session=True,
    )


def stop_children(children: Iterable[ChildProcess], timeout_s: float) -> None:
    """Send SIGTERM to all ``children``, and kill those that still run after ``timeout_s``."""
    deadline, children = time.monotonic() + timeout_s, list(children)
    for child in children:
        child.terminate()
    for child in children:
        try:
            child.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()


def find_redis_executable() -> str | None:
    """Return the path of the Redis or Valkey server, if one is installed."""
    return shutil.which("redis-server") or shutil.which("valkey-server")


def find_private_redis_url(data_dir: Path) -> str | None:
    """Return the URL of the private Redis of the service in ``data_dir``, if one is running."""
    socket_path = (data_dir / "redis.sock").resolve()
    return _format_socket_url(socket_path) if socket_path.exists() else None


@contextmanager
def run_private_redis(executable: str, data_dir: Path) -> Iterator[str]:
    """Run Redis on a Unix socket that only this user can access, restart it if it exits, and yield its URL."""
    with ExitStack() as stack:
        lock = stack.enter_context((data_dir / "redis.lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BodyrangeError(
                "already_serving",
                f"Another bodyrange serves {data_dir}. To run two, set the same BODYRANGE_REDIS_URL for both.",
            ) from None
        socket_path = link = data_dir.resolve() / "redis.sock"
        link.unlink(missing_ok=True)
        stack.callback(link.unlink, missing_ok=True)
        if len(bytes(socket_path)) > MAX_SOCKET_PATH_BYTES:
            socket_path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")), link.name)
            link.symlink_to(socket_path)
        command = [executable, "--port", "0", "--unixsocket", str(socket_path), "--unixsocketperm", "600"]
        command += ["--save", "", "--appendonly", "no", "--dir", str(socket_path.parent)]
        processes: list[ChildProcess] = []

        def ensure_running() -> None:
            if processes and processes[0].poll() is not None:
                log.warning("Redis ended with status %d. Starting another.", processes.pop().returncode)
            if not processes:
                processes.append(spawn_child(command))

        stack.callback(stop_children, processes, 2)
        stack.enter_context(run_periodically("Redis supervisor", ensure_running, 0.5))
        yield _format_socket_url(socket_path)


def _format_socket_url(socket_path: Path) -> str:
    return f"unix://{quote(str(socket_path))}"


def generate_worker_name() -> str:
    """Return a unique name that starts with the host name."""
    return f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"


def count_local_workers(settings: Settings) -> int:
    """Count this host's workers whose heartbeat (see ``WorkerRegistry``) is recent, without the database."""
    count = 0
    for path in (settings.data_dir / "heartbeats").glob(f"{socket.gethostname()}-{'?' * 8}@*"):
        with suppress(FileNotFoundError):
            count += path.stat().st_mtime > time.time() - settings.worker_silence_s
    return count


class WorkerLauncher:
    """Starts worker processes for one Redis. They coordinate compilation through ``compile_lock_fd``."""

    def __init__(self, redis_url: str, data_dir: Path, compile_lock_fd: int) -> None:
        self.redis_url, self._compile_lock_fd = redis_url, compile_lock_fd
        self.workers: dict[str, ChildProcess] = {}
        """The worker processes by name."""
        self._environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", **os.environ} | {
            "BODYRANGE_DATA_DIR": str(data_dir.resolve()),
            "BODYRANGE_REDIS_URL": redis_url,
        }

    def start_worker(self) -> None:
        name = generate_worker_name()
        command = [
            sys.executable,
            "-P",
            "-m",
            "bodyrange.workers.queue.worker_main",
            name,
            str(self._compile_lock_fd),
        ]
        self.workers[name] = spawn_child(command, self._environment, inherited_fds=[self._compile_lock_fd])


@contextmanager
def open_launcher(redis_url: str, data_dir: Path) -> Iterator[WorkerLauncher]:
    """Yield a launcher for ``redis_url``. On exit, kill the workers that no supervisor has stopped."""
    with tempfile.TemporaryFile(dir=data_dir) as compile_lock_file:
        launcher = WorkerLauncher(redis_url, data_dir, compile_lock_file.fileno())
        try:
            yield launcher
        finally:
            stop_children(launcher.workers.values(), 0)


@contextmanager
def open_configured_launcher(settings: Settings) -> Iterator[WorkerLauncher | None]:
    """Yield a launcher for the configured Redis or a private one; None if jobs run on threads."""
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        url = _resolve_redis_url(settings, stack)
        yield stack.enter_context(open_launcher(url, settings.data_dir)) if url else None


def _resolve_redis_url(settings: Settings, stack: ExitStack) -> str | None:
    if settings.queue == "threads":
        return None
    if settings.redis_url:
        return settings.redis_url.get_secret_value()
    if executable := find_redis_executable():
        return stack.enter_context(run_private_redis(executable, settings.data_dir))
    if settings.queue == "redis":
        raise BodyrangeError("no_redis", f"BODYRANGE_QUEUE is redis: {_REDIS_INSTALL_HINT}.")
    log.warning("Jobs run on threads. For workers that survive a crash, %s.", _REDIS_INSTALL_HINT)
    return None
