"""Start processes, and end them together with everything that they started."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil


class Supervisor:
    """Children, their descendants and their scratch folders, for the length of a `with` block.
    Call `track` now and then, so that orphans are known too.

    If this process is killed outright, a small watcher cleans up in its place. Children carry
    `mark` in their environment, so one is found even if an interrupt came before it was noted.
    """

    def __init__(self, mark: str | None = None) -> None:
        self._mark = mark or f"SEPAL_SUPERVISOR_{secrets.token_hex(8).upper()}"
        self._watcher: subprocess.Popen[bytes] | None = None
        self._children: list[subprocess.Popen[bytes]] = []
        self._known: set[psutil.Process] = set()
        self._folders: list[str] = []

    def __enter__(self) -> Self:
        command = [sys.executable, "-P", __file__, self._mark]
        self._watcher = subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._clean_up()
        if self._watcher:
            self._watcher.kill()
            self._watcher.communicate()

    def start(
        self, command: Sequence[str], env: Mapping[str, str] = os.environ, **options: Any
    ) -> subprocess.Popen[bytes]:
        # In a session of its own, a child is spared the Ctrl-C and cannot orphan its children.
        marked = {**env, self._mark: "1"}
        child = subprocess.Popen(command, env=marked, start_new_session=True, **options)
        self._children.append(child)
        self._adopt({psutil.Process(child.pid)})
        return child

    def scratch(self, parent: str | None = None) -> Path:
        """Make a private folder that is removed once the processes have ended."""
        self._folders.append(folder := tempfile.mkdtemp(prefix="sepal-", dir=parent))
        self._tell_watcher([folder])
        return Path(folder)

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

    def watch(self) -> None:
        """Be the watcher. Its input ends when the process that it serves does."""
        for item in map(json.loads, sys.stdin):
            if isinstance(item, str):
                self._folders.append(item)
            else:
                with suppress(psutil.Error):
                    self._known.add(psutil.Process(item))
        self._clean_up()

    def _adopt(self, processes: set[psutil.Process]) -> None:
        self._known |= processes
        self._tell_watcher([process.pid for process in processes])

    def _tell_watcher(self, items: Sequence[int | str]) -> None:
        if self._watcher and self._watcher.stdin:
            with suppress(BrokenPipeError):
                self._watcher.stdin.write("".join(f"{json.dumps(i)}\n" for i in items).encode())

    def _clean_up(self) -> None:
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._mark in process.environ():
                    self._adopt({process})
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
            child.kill()  # its environment may not be readable yet
            child.wait()
        psutil.wait_procs(list(self._known), timeout=2)
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    Supervisor(sys.argv[1]).watch()
