"""Run cells in a Jupyter kernel, and outlive those that crash it or never end."""

import ast
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any, NamedTuple

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).resolve().parents[__name__.count(".")]  # from which this module imports
START_SECONDS = 300
INTERRUPT_SECONDS = 3
# Before any student's code, so that the checks are ours and imports cost no cell its time.
PRELUDE = f"import matplotlib.pyplot, {__package__}.checks as _checks"


def environment() -> dict[str, str]:
    """In which a kernel imports this copy of DiverseViT, whatever its folder."""
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


class Outcome(NamedTuple):
    problem: str = ""  # empty if the code ran to its end
    value: Any = None
    fatal: bool = False  # the kernel is dead, or deaf to interrupts
    timed_out: bool = False


class Kernel:
    """Use with `contextlib.closing`. It is no sandbox: the code has all the user's rights."""

    def __init__(self, folder: str, timeout: float, gigabytes: float = 4) -> None:
        self.folder, self.timeout, self.gigabytes = folder, timeout, gigabytes
        self.history: list[str] = []  # what a new kernel must run to stand where this one does
        self.running = False

    def run(self, code: str, expression: str = "None", remember: bool = True) -> Outcome:
        """Run `code`, then read `expression`, whose value must be a Python literal."""
        while not self.running:
            self.start()
            self.replay()
        outcome = self.execute(code, expression, self.timeout)
        if outcome.fatal:
            self.close()
        elif remember and not outcome.timed_out:  # which a replay would wait for again
            self.history.append(code)
        return outcome

    def start(self) -> None:
        # With no folders to search, "python3" is this interpreter, whatever else is registered.
        self.manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        self.manager.start_kernel(
            cwd=self.folder,
            env=environment() | {"MPLBACKEND": "agg"},
            extra_arguments=["--HistoryManager.hist_file=:memory:"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.client = self.manager.blocking_client()
        self.running = True
        self.client.start_channels()
        self.client.wait_for_ready(timeout=START_SECONDS)
        self.client.iopub_channel.stop()  # so that output is dropped, and piles up nowhere
        self.process = psutil.Process(getattr(self.manager.provisioner, "pid", None))
        if problem := self.execute(PRELUDE, "None", START_SECONDS).problem:
            raise ImportError(f"The kernel could not import the checks: {problem}")

    def replay(self) -> None:
        for i, code in enumerate(self.history):
            outcome = self.execute(code, "None", self.timeout)
            if outcome.fatal or outcome.timed_out:
                del self.history[i]
                self.close()
                return

    def close(self) -> None:
        if self.running:
            self.running = False
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)

    def execute(self, code: str, expression: str, timeout: float) -> Outcome:
        request = self.client.execute(
            code, user_expressions={"value": expression}, allow_stdin=False, stop_on_error=False
        )
        reply = self.wait(request, timeout)
        if self.too_big():
            return Outcome(f"took more than {self.gigabytes:g} GB of memory", fatal=True)
        if reply is None and not self.manager.is_alive():
            return Outcome("killed the kernel", fatal=True)
        if reply is None:
            self.manager.interrupt_kernel()
            deaf = self.wait(request, INTERRUPT_SECONDS) is None
            return Outcome(f"did not end within {timeout:g} s", fatal=deaf, timed_out=True)
        if any(payload["source"] == "ask_exit" for payload in reply.get("payload", [])):
            return Outcome("called exit()", fatal=True)
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        if result["status"] != "ok":
            return Outcome(f"raised {result.get('ename')}: {result.get('evalue')}")
        try:
            return Outcome(value=ast.literal_eval(result["data"]["text/plain"]))
        except (KeyError, SyntaxError, ValueError):
            return Outcome("changed how the kernel shows values", fatal=True)

    def wait(self, request: str, timeout: float) -> dict[str, Any] | None:
        """The reply to a request, or None if time or memory runs out or the kernel dies."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and self.manager.is_alive() and not self.too_big():
            try:
                message = self.client.get_shell_msg(timeout=0.1)
            except Empty:
                continue
            if message["parent_header"].get("msg_id") == request:
                return message["content"]
        return None

    def too_big(self) -> bool:
        held = 0
        with suppress(psutil.Error):  # a process may end while it is counted
            for process in [self.process, *self.process.children(recursive=True)]:
                held += process.memory_info().rss
        return held > self.gigabytes * 1e9
