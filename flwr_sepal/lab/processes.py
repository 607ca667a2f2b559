"""Start processes, and end them together with everything that they started."""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import psutil


class Supervisor:
    """Children and their descendants. Call `track` now and then, so that orphans are known too.

    If this process is killed outright, a small watcher ends them in its place.
    """

    def __init__(self) -> None:
        self._watcher: subprocess.Popen[bytes] | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._known: set[psutil.Process] = set()

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        # In a session of its own, a child is spared the Ctrl-C and cannot orphan its children.
        child = subprocess.Popen(command, start_new_session=True, **options)
        self._children.append(child)
        self._watcher = self._watcher or subprocess.Popen(
            [sys.executable, "-P", __file__], 0, stdin=subprocess.PIPE, start_new_session=True
        )
        self._adopt({psutil.Process(child.pid)})
        return child

    def _adopt(self, processes: set[psutil.Process]) -> None:
        self._known |= processes
        if self._watcher and self._watcher.stdin:
            with suppress(BrokenPipeError):
                self._watcher.stdin.write(b"".join(b"%d\n" % each.pid for each in processes))

    def track(self) -> set[psutil.Process]:
        """Note every descendant, and return those that are new."""
        children: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter(["ppid"]):
            children.setdefault(process.info["ppid"], []).append(process)
        found, parents = set(), [process for process in self._known if process.is_running()]
        while parents:
            new = set(children.pop(parents.pop().pid, ())) - self._known
            found |= new
            parents += new
        self._adopt(found)
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        running = set(self._known)
        while running:  # stop them first, so that none can start another unseen
            for process in running:
                with suppress(psutil.Error):
                    process.suspend()
            running = self.track()
        for process in self._known:
            with suppress(psutil.Error):
                process.kill()
        for child in self._children:
            child.wait()
        psutil.wait_procs(list(self._known), timeout=2)
        if self._watcher:
            self._watcher.kill()
            self._watcher.communicate()


if __name__ == "__main__":  # the watcher: its input ends when the process that it serves does
    with Supervisor() as supervisor:
        for line in sys.stdin:
            with suppress(psutil.Error):
                supervisor._adopt({psutil.Process(int(line))})
