"""Share out the bytes of a card that NVML puts down to no process, by watching them change.

Each rise is kept as a block, with the parties that may have made it. A fall removes the blocks
that explain it best. A party whose framework counts its bytes is charged that count and a
context instead. Whatever is left is outsiders'.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tune_headroom.probes.outsider_peak import COUNTER_LAG, NOISE, OutsiderPeak
from tune_headroom.units import MiB

LARGEST_CONTEXT = 1280 * MiB
LONGEST_RELEASE = 30.0
_USUAL_CONTEXT = 512 * MiB
_STEP_TOLERANCE = 4 * MiB
_CONTEXT_SECONDS = 2.0  # The longest that making a context takes.
_FIRST_BURST = 0.5  # For this long after a party starts, growth is its own.
_RELEASE_GAP = 0.5  # A release that has paused for this long is over.


@dataclass(eq=False, slots=True)
class Party:
    """A tenant as followed over time."""

    name: str
    since: float
    pids: frozenset[int] = frozenset()
    count: int | None = None
    active: bool = False
    seen_with_cuda: bool = False
    contexts: int = 0
    """How many of its processes have made a CUDA context."""
    context_size: int | None = None
    started_at: float | None = None
    """When its current trial was first seen to allocate."""
    blurred: bool = False
    """Someone freed bytes, and they may or may not have been its own."""
    left_at: float | None = None
    released_at: float | None = None


@dataclass(eq=False, slots=True)
class _Block:
    size: int
    owners: set[Party]
    at: float
    maybe_outside: bool = False
    claimants: frozenset[Party] = frozenset()
    """Parties without a context yet: the block is theirs if one is complete soon after."""


class CardTotal:
    def __init__(self) -> None:
        self._context_size: int | None = None
        self.outside = 0
        self.outside_peak = OutsiderPeak()
        self.held: dict[Party, int] = {}
        """Includes parties that have left, for as long as the card keeps their bytes."""
        self._blocks: list[_Block] = []
        self._counted: dict[Party, int] = {}
        self._outside_steps: deque[int] = deque(maxlen=32)
        self._total = 0

    def update(
        self,
        now: float,
        total: int,
        parties: Sequence[Party],
        *,
        unlisted: Iterable[tuple[str, int]] = (),
        outsider_arrived: bool = False,
    ) -> None:
        """`parties` may hold part of `total`; `unlisted` have just left NVML's list."""
        self._see_off(now, parties)
        self._settle_claims(now)
        change, self._total = total - self._total, total
        for name, size in unlisted:
            if (kept := min(size, change)) > 0:
                self._blocks.append(_Block(kept, {Party(name, now, left_at=now)}, now))
                change -= kept
        if change > 0 and not outsider_arrived:
            self._rise(now, change, parties)
        elif change < 0:
            self._fall(now, -change)
        self._settle_releases(now, parties)
        counted_before = sum(self._counted.values())
        self._read_counters(now, parties)
        self._share_out()
        self.outside_peak.explain(sum(self._counted.values()) - counted_before, self.outside)
        self.outside_peak.see(now, self.outside)

    def is_measured(self, party: Party) -> bool:
        if party.count is not None:
            return party.count > 0 and self.held.get(party, 0) >= party.count
        blocks = self._blocks_of(party)
        shared = sum(block.size for block in blocks if len(block.owners) > 1)
        return bool(blocks) and shared < NOISE and not party.blurred

    def _blocks_of(self, party: Party) -> list[_Block]:
        return [block for block in self._blocks if party in block.owners]

    def _see_off(self, now: float, parties: Sequence[Party]) -> None:
        for party in self.held.keys() - set(parties):
            if party.left_at is None:
                self._disown(party)  # NVML has begun to list it.
            elif party in self._counted:
                self._disown(party)
                self._blocks.append(_Block(self.held[party], {party}, now))
            self._counted.pop(party, None)

    def _disown(self, party: Party) -> None:
        for block in self._blocks:
            block.owners.discard(party)
        self._drop_empty_blocks()

    def _is_outside_step(self, size: int) -> bool:
        return self.outside_peak.lives and any(_same(size, step) for step in self._outside_steps)

    def _rise(self, now: float, size: int, parties: Sequence[Party]) -> None:
        waiting = {party for party in parties if party.active and party.started_at is None}
        fresh = {party for party in waiting if party.contexts}
        if self._is_outside_step(size) and not (fresh and self._outside_is_near_peak(size)):
            return
        starting = {party for party in parties if _is_starting(party, now)}
        bursting = {party for party in parties if _is_starting(party, now, _FIRST_BURST)}
        uncounted = {
            party for party in parties if party.count is None and party.active and party.contexts
        }
        owners = fresh or bursting or starting or uncounted
        claimants = frozenset(waiting - fresh if size <= LARGEST_CONTEXT else ())
        if not owners and not claimants:
            self._outside_steps.append(size)
            return
        for party in fresh:
            party.started_at = now
            party.blurred &= self.held.get(party, 0) > LARGEST_CONTEXT
        maybe_outside = self.outside_peak.lives and not fresh
        self._blocks.append(_Block(size, owners, now, maybe_outside, claimants))

    def _settle_claims(self, now: float) -> None:
        for block in self._blocks:
            if made := {party for party in block.claimants if party.contexts}:
                if not block.owners:
                    self.outside_peak.explain(block.size, max(0, self.outside - block.size))
                    self.outside -= block.size
                block.owners, block.maybe_outside = made, False
            if made or now - block.at > _CONTEXT_SECONDS:
                block.claimants = frozenset()
        self._drop_empty_blocks()

    def _drop_empty_blocks(self) -> None:
        self._blocks = [
            block for block in self._blocks if block.size and (block.owners or block.claimants)
        ]

    def _outside_is_near_peak(self, rise: int) -> bool:
        return self.outside + rise > self.outside_peak.value + _STEP_TOLERANCE

    def _fall(self, now: float, size: int) -> None:
        leaving = [block for block in self._blocks if any(map(_has_left, block.owners))]
        released = _same(size, sum(block.size for block in leaving))
        if self._is_outside_step(size) and size <= self.outside and not released:
            return
        if leaving:
            for party in {party for block in leaving for party in block.owners if _has_left(party)}:
                party.released_at = now
            exact = self._exact_blocks(size, leaving_only=True)
            surest_first = sorted(leaving, key=lambda block: not all(map(_has_left, block.owners)))
            size -= self._take(size, exact or surest_first)
        else:
            suspects = (
                self._exact_blocks(size, leaving_only=False)
                or self._emptied_blocks(size)
                or [block for block in reversed(self._blocks) if block.maybe_outside]
            )
            self._suspect_outsider(now, size, suspects)
            size -= self._take(size, suspects)
        if size > _STEP_TOLERANCE and not leaving and not self._counted and size <= self.outside:
            self._outside_steps.append(size)
        # Outsiders absorb the rest if they can; _share_out takes what they cannot from the blocks.

    def _exact_blocks(self, size: int, *, leaving_only: bool) -> list[_Block]:
        """The blocks that one party would free, newest first, to make a fall of just this size."""
        runs = []
        for party in sorted(self.held, key=lambda party: party.active):
            if leaving_only and not _has_left(party):
                continue
            blocks = self._blocks_of(party)[::-1]
            sums = accumulate(block.size for block in blocks)
            whole = [blocks[: end + 1] for end, freed in enumerate(sums) if _same(size, freed)]
            single = [[block] for block in blocks if _same(size, block.size)]
            runs += [(party, run) for run in (whole or single)[:1]]
        if not runs:
            return []
        party, chosen = runs[0]
        if party.active and not _has_left(party):
            # Twins: either may be the one that freed, so either may own what remains.
            for _, twin in runs[1:]:
                for block in twin:
                    block.owners.add(party)
        return chosen

    def _emptied_blocks(self, size: int) -> list[_Block]:
        """The blocks of the party that this fall would leave with just a context."""
        context = self._context_size or _USUAL_CONTEXT
        outsider_could = size <= self.outside - NOISE
        remainders = {
            party: held - size
            for party, held in self.held.items()
            if party.count is None
            and NOISE <= held - size <= LARGEST_CONTEXT
            and (not outsider_could or not party.active or _same(held - size, context))
        }
        if not remainders:
            return []
        party = min(remainders, key=lambda one: (one.active, abs(remainders[one] - context)))
        if len(remainders) == 1 and self.is_measured(party):
            self._context_size = min(remainders[party], self._context_size or LARGEST_CONTEXT)
        return self._blocks_of(party)[::-1]

    def _suspect_outsider(self, now: float, size: int, blocks: list[_Block]) -> None:
        """Bytes that came and went while their supposed owners ran on may be an outsider's."""
        doubtful = [block for block in blocks if block.maybe_outside]
        if freed := min(size, sum(block.size for block in doubtful)):
            # A trial that frees everything and then ends was no outsider.
            emptied = [
                party
                for block in doubtful
                for party in block.owners
                if self.held.get(party, 0) - freed <= LARGEST_CONTEXT
            ]
            self.outside_peak.see(
                now,
                self.outside + sum(block.size for block in doubtful),
                stands=lambda: all(party.active and not _has_left(party) for party in emptied),
                confirmed=lambda: self._outside_steps.append(freed),
            )

    def _take(self, size: int, blocks: Iterable[_Block]) -> int:
        left = size
        for block in blocks:
            taken = min(left, block.size)
            block.size -= taken
            left -= taken
        self._drop_empty_blocks()
        return size - left

    def _settle_releases(self, now: float, parties: Sequence[Party]) -> None:
        """What outlasts a party's release was never its own."""
        for party in {party for block in self._blocks for party in block.owners}:
            if party.left_at is None:
                continue
            released = party.released_at is not None and now - party.released_at > _RELEASE_GAP
            if released or now - party.left_at > LONGEST_RELEASE:
                for block in self._blocks_of(party):
                    if block.owners == {party} and not block.maybe_outside:
                        block.owners |= {
                            other
                            for other in parties
                            if other.count is None and (other.since <= block.at or other.blurred)
                        }
                self._disown(party)

    def _read_counters(self, now: float, parties: Sequence[Party]) -> None:
        for party in parties:
            if party.count is None:
                self._counted.pop(party, None)
                continue
            blocks = self._blocks_of(party)
            own = sum(block.size for block in blocks if len(block.owners) == 1)
            if party.started_at is None and party.count:
                party.started_at = now
            if party.context_size is None and _is_starting(party, now):
                # Its counter may be behind the card, so the card has the last word for now.
                guess = party.count + (self._context_size or _USUAL_CONTEXT)
                self._counted[party] = own if own >= party.count + NOISE else guess
                continue
            if party.context_size is None and party.started_at is not None:
                if NOISE <= own - party.count <= LARGEST_CONTEXT:
                    self._context_size = own - party.count
                party.context_size = self._context_size or _USUAL_CONTEXT
            self._disown(party)
            self._counted[party] = party.count + (
                party.context_size or self._context_size or _USUAL_CONTEXT
            )

    def _share_out(self) -> None:
        def uncounted_blocks() -> list[_Block]:
            owned = [block for block in self._blocks if block.owners]
            return [block for block in owned if block.owners.isdisjoint(self._counted)]

        blocks = uncounted_blocks()
        holders = {party for block in blocks for party in block.owners}
        excess = max(0, sum(block.size for block in blocks) - self._total)
        self._take(excess, reversed(blocks))
        for party in holders:
            party.blurred = len(holders) > 1 and (party.blurred or excess >= NOISE)
        self.held = {party: 0 for block in self._blocks for party in block.owners}
        for block in uncounted_blocks():
            for party, size in split(block.size, block.owners).items():
                self.held[party] += size
        room, claimed = self._total - sum(self.held.values()), sum(self._counted.values())
        for party, size in self._counted.items():
            self.held[party] = size if claimed <= room else size * room // claimed
        self.outside = self._total - sum(self.held.values())


def split(size: int, parties: Iterable[Party]) -> dict[Party, int]:
    """Equal parts that add up to `size`."""
    ordered = sorted(parties, key=lambda party: party.name)
    part, spare = divmod(size, len(ordered))
    return {party: part + (index < spare) for index, party in enumerate(ordered)}


def _same(size: int, other: int) -> bool:
    return abs(size - other) <= _STEP_TOLERANCE


def _has_left(party: Party) -> bool:
    return party.left_at is not None


def _is_starting(party: Party, now: float, within: float = COUNTER_LAG) -> bool:
    return party.started_at is not None and now - party.started_at < within
