"""Start processes, and end them together with everything that they started."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import psutil


class Family:
    """Children and their descendants. Call `track` now and then, so that orphans are known too."""

    def __init__(self) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._known: set[psutil.Process] = set()

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        # In a session of its own, a child is spared the Ctrl-C and cannot orphan its children.
        child = subprocess.Popen(command, start_new_session=True, **options)
        self._children.append(child)
        self._known.add(psutil.Process(child.pid))
        return child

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
        self._known |= found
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
