"""The sweep's workers on this node, and what each holds."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from tune_headroom.forkserver.folders import (
    FORK_SERVER,
    WORKER_VARIABLE,
    fork_path,
    sweep_directory,
)
from tune_headroom.forkserver.request import FORK_VARIABLE
from tune_headroom.node import mps
from tune_headroom.node.signals import Suspender
from tune_headroom.node.worker import Worker
from tune_headroom.probes.footprint import Footprint, open_gauge, shared_anonymous
from tune_headroom.probes.processes import ProcessTrees, find_marker
from tune_headroom.probes.tagged import TaggedWorkers
from tune_headroom.trial.slot import Slot, open_slot, slot_path

_SEARCH_EVERY_S = 0.5
_SEARCH_WHILE_STARTING_S = 0.04
_SHARED_AFTER_S = 3.0


class Workers:
    def __init__(self, sweep: str, node: str, raylet: int, suspender: Suspender) -> None:
        self._suspender = suspender
        self.trees = ProcessTrees()
        self.shared: set[int] = set()
        self.fork_servers = Footprint()
        self._prefix = f"{sweep}/"
        self._place = (sweep, node)
        self._directory = directory = sweep_directory(sweep, node)
        self._tagged = TaggedWorkers(
            raylet, WORKER_VARIABLE, passing=FORK_VARIABLE, taking_over=directory.exists()
        )
        self._workers: dict[int, Worker] = {}
        self._unopened: set[int] = set()
        """Workers that were to run an actor here, and have yet to make their slots."""
        self._searched_at = -_SEARCH_EVERY_S

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self._workers.values()))

    def __getitem__(self, worker: int) -> Worker:
        return self._workers[worker]

    def refresh(self, now: float, expected: Collection[int], host: str) -> None:
        """Workers in `expected` stay listed after they have gone, for their last figures."""
        awaited = {w for w in expected if w not in self._workers or self._workers[w].slot is None}
        self._unopened |= awaited
        if now - self._searched_at >= (_SEARCH_WHILE_STARTING_S if awaited else _SEARCH_EVERY_S):
            self._searched_at = now
            self._directory = sweep_directory(*self._place)
            self.shared = set(filter(psutil.pid_exists, self.shared))
            self._search(now)
        self.trees.refresh(now)
        self.fork_servers.update()
        for worker in self:
            worker.alive = self.trees.root_alive(worker.key)
            if not worker.alive and now - (worker.ended_at or now) > _SHARED_AFTER_S:
                self._disown_shared(worker)
            if worker.slot is not None:
                worker.borrowed = min(worker.borrowed, worker.slot.borrowed)
            # What it forked shares the same pages with the fork server.
            borrowed = worker.borrowed if worker.alive or self.trees.has_forks(worker.key) else 0
            worker.used[host] = max(self.trees.footprint(worker.key) - borrowed, 0)
            if self.trees.empty(worker.key) and worker.id not in expected:
                self._forget(worker)

    def _disown_shared(self, worker: Worker) -> None:
        """Ray workers that outlive their trial, such as Ray Train's helpers, serve the cluster."""
        for process in {*self.trees.members(worker.key)} - {*self.trees.family(worker.key)}:
            self.trees.detach(worker.key, process.pid)
            self.shared.add(process.pid)

    def _search(self, now: float) -> None:
        newcomers = self._tagged.newcomers(now)
        self._adopt_forks()
        for pid, tag in newcomers:
            if (worker_id := self._owner(pid, tag)) is not None:
                if worker_id in self._workers:
                    self.trees.attach(str(worker_id), pid)
                else:
                    self._adopt(worker_id, pid)
            elif tag == self._prefix + FORK_SERVER:
                self._note_fork_server(pid)
        for path in self._directory.glob("*.slot"):
            worker = self._workers.get(int(path.stem))
            if worker is None or worker.slot is None:
                with suppress(OSError):
                    self._open(path, worker)

    def _note_fork_server(self, pid: int) -> None:
        """Its forks carry the same tag."""
        if (gauge := open_gauge(pid)) and not gauge.stat.forked:
            self.fork_servers.add(gauge, related=False)

    def _owner(self, pid: int, tag: str) -> int | None:
        if not tag.startswith(self._prefix):
            return None
        if (name := tag.removeprefix(self._prefix)) != FORK_SERVER:
            return int(name)
        # What a forked worker left behind before this agent's time is known by its slot alone.
        slots = [] if pid in self.trees.all_pids() else self._directory.glob("*.slot")
        marker = find_marker(pid, [str(path) for path in slots])
        return None if marker is None else int(Path(marker).stem)

    def _adopt_forks(self) -> None:
        for path in self._directory.glob("*.fork"):
            if (worker_id := int(path.stem)) not in self._workers:
                with suppress(OSError, ValueError):
                    pid = int(path.read_text())
                    if not self._is_tagged(pid):
                        path.unlink()
                    elif worker := self._adopt(worker_id, pid):
                        self._unopened.add(worker_id)
                        worker.borrowed = self.trees.footprint(worker.key)

    def open_slots(self) -> Iterator[Slot]:
        """By their files alone, for when nothing else can be read."""
        for path in sweep_directory(*self._place).glob("*.slot"):
            with suppress(OSError):
                yield open_slot(path)

    def _open(self, path: Path, worker: Worker | None) -> None:
        slot = open_slot(path)
        if not slot.pid:
            return
        if worker is None or slot.pid not in self.trees.pids(worker.key):
            # The slot may be from before this agent's time, and its pid someone else's by now.
            worker = self._adopt(int(path.stem), slot.pid) if self._is_tagged(slot.pid) else None
        if worker is None:
            path.unlink()
        else:
            worker.slot = slot
            self._unopened.discard(worker.id)
            if worker.borrowed:
                # Loading the trainable has made many of those pages its own.
                # After an earlier agent's look it may be too large to be looked at again.
                slot.borrowed = worker.borrowed = slot.borrowed or shared_anonymous(slot.pid)

    def _is_tagged(self, pid: int) -> bool:
        try:
            return psutil.Process(pid).environ().get(WORKER_VARIABLE, "").startswith(self._prefix)
        except psutil.Error:
            return False

    def _adopt(self, worker_id: int, pid: int) -> Worker | None:
        marker = str(slot_path(self._directory, worker_id))
        if not self.trees.adopt(str(worker_id), pid, marker=marker):
            return None
        return self._workers.setdefault(worker_id, Worker(worker_id, lease=worker_id))

    def _forget(self, worker: Worker) -> None:
        del self._workers[worker.id]
        self._unopened.discard(worker.id)
        self.trees.forget(worker.key)
        worker.slot = None
        for path in (slot_path, fork_path):
            with suppress(OSError):
                path(self._directory, worker.id).unlink()

    def signalable(self, worker: Worker) -> list[psutil.Process]:
        """The actor and its descendants. Ray's other workers may serve several trials."""
        family = self.trees.family(worker.key) if worker.slot is not None else []
        if worker.mps_clients is None:
            return family
        return mps.as_clients(family, worker.mps_clients, self._suspender)

    def helpers(self, worker: Worker) -> dict[int, int]:
        """Ray's other workers that its trial started, and their descendants: whose each is."""
        if worker.slot is None and worker.id in self._unopened:
            return {}
        own = worker.slot.pid if worker.slot is not None else None
        return {pid: head for pid, head in self.trees.heads(worker.key).items() if head != own}

    def unclaimed(self, worker: Worker) -> list[psutil.Process]:
        """What Ray started for an actor that was called off, and would keep idle for good."""
        if worker.id not in self._unopened:
            return []
        idle = []
        for process in self.trees.members(worker.key):
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith("ray::IDLE"):
                    idle.append(process)
        return idle
