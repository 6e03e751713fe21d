"""Follows the size of the driver and of the experiment's checkpoint, and names what grows."""

from dataclasses import dataclass

from tune_headroom._ray.experiment import Experiment
from tune_headroom.core.state import Node
from tune_headroom.diagnostics.captures import Scale, largest
from tune_headroom.units import GiB, KiB, MiB, format_bytes

_LEAST_GROWTH = 256 * MiB
_RISES = 3
_LARGE_CHECKPOINT = 32 * MiB
_USUAL_CHECKPOINT_PER_TRIAL = 128 * KiB

_REMEDIES = {
    "stored results": "Report only numbers to Tune, and save larger things to files.",
    "trial configs": "Pass large values with tune.with_parameters, not in param_space.",
    "searcher": "Shrink its search space: a long tune.choice costs far more than a range.",
    "scheduler": "Have it keep less of each result.",
    "callback": "Have it write to disk what it now keeps.",
}


@dataclass
class Course:
    least: int = 0
    now: int = 0
    rises: int = 0
    told: int = 0
    _mark: int = 0

    def note(self, size: int) -> None:
        self.now, self.least = size, min(self.least or size, size)
        if size > 1.05 * self._mark:
            self.rises, self._mark = self.rises + bool(self._mark), size

    @property
    def growth(self) -> int:
        return self.now - self.least

    def is_news(self) -> bool:
        """True once it has kept growing, and again each time that it has doubled."""
        news = self.rises >= _RISES and self.now >= 2 * self.told
        self.told = self.now if news else self.told
        return news


def worth_saying(room: int) -> int:
    """The least growth that is."""
    return max(_LEAST_GROWTH, min(room // 10, 2 * GiB))


class Driver:
    def __init__(self, experiment: Experiment) -> None:
        self.node: Node | None = None
        self._experiment = experiment
        self._memory = Course()
        self._checkpoint = Course()
        self._most_room = 0
        """The most that the driver and the trials have had between them."""

    def read(self, node: Node) -> None:
        if node.driver:
            self.node = node
            self._memory.note(node.driver)
            self._most_room = max(self._most_room, node.host.capacity + node.driver)

    def room_taken(self, actor: int) -> int:
        """The bytes for which the driver is to blame if a trial does not fit beside it."""
        if self.node is None or self.node.host.capacity == self.node.host.reading.cap:
            return 0
        memory = self._memory
        room = self._most_room - memory.now
        if room < min(2 * actor, memory.now):
            return memory.now
        return memory.growth if memory.growth >= max(_LEAST_GROWTH, room // 3) else 0

    def on_memory(self) -> str | None:
        room = self.node.host.capacity if self.node else 0
        if self._memory.growth < worth_saying(room) or not self._memory.is_news():
            return None
        return f"the driver keeps growing: {self.describe()}"

    def describe(self) -> str:
        memory = self._memory
        size = f"it holds {format_bytes(memory.now)}"
        if memory.growth >= _LEAST_GROWTH:
            size += f", up from {format_bytes(memory.least)}"
        count, part, line = self._largest_part("")
        if count < max(memory.growth, _LEAST_GROWTH) // 4:
            return (
                f"{size}. No searcher, callback or stored result holds much of that, so look at "
                "the script's own variables, and at libraries that it calls."
            )
        return f"{size}. {line}. {_remedy(part)}"

    def on_checkpoint(self) -> str | None:
        sizes = self._experiment.checkpoint_sizes()
        course = self._checkpoint
        course.note(sum(sizes.values()))
        usual = _USUAL_CHECKPOINT_PER_TRIAL * self._experiment.trial_count
        if course.now < max(_LARGE_CHECKPOINT, usual) or not course.is_news():
            return None
        kind = max(sizes, key=sizes.__getitem__)
        _, part, _ = self._largest_part(kind)
        return (
            f"the experiment's checkpoint keeps growing: it is {format_bytes(course.now)} after "
            f"{self._experiment.trial_count} trials, of which {format_bytes(sizes[kind])} is from "
            f"{part}. {_remedy(part)}"
        )

    def _largest_part(self, kind: str) -> tuple[int, str, str]:
        scale = Scale(shipped=False, sample=50, skip=self._experiment.not_parts)
        weighed = {name: scale.weigh(name, part) for name, part in self._experiment.parts().items()}
        name = max((n for n in weighed if n.startswith(kind)), key=lambda n: weighed[n][0])
        count, found = weighed[name]
        line = f"The largest part is {name}, with about {format_bytes(count)}"
        inner = [part for part in largest(found) if part.steps and part.bytes > count / 2]
        return count, name, f"{line} ({inner[0]})" if inner else line


def _remedy(part: str) -> str:
    return next(remedy for kind, remedy in _REMEDIES.items() if part.startswith(kind))
