"""Share out the bytes of a card that NVML puts down to no process, by watching them change.

Each rise is kept as a block, with the parties that may have made it. A fall removes the blocks
that explain it best, and is put right if a trial then ends that explains it better. A party
whose framework counts its bytes is charged that count and a context instead. Whatever is left
is outsiders'.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from tune_headroom.probes.outsider_peak import COUNTER_LAG, NOISE, OutsiderPeak
from tune_headroom.units import MiB

LARGEST_CONTEXT = 1280 * MiB
LONGEST_RELEASE = 30.0
_USUAL_CONTEXT = 512 * MiB
_CONTEXT_SPREAD = 256 * MiB  # Libraries load kernels and workspaces into it as they go.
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
    just_ended: bool = False
    """Its trial has ended since the last update."""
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


@dataclass(eq=False, slots=True)
class _Fall:
    """A fall of the total whose cause is so far a guess."""

    size: int
    at: float
    taken: dict[_Block, int] = field(default_factory=dict)
    rivals: set[Party] = field(default_factory=set)
    """The parties that explain it equally well."""
    by_outsider: bool = False
    explained: bool = False


class CardTotal:
    def __init__(self) -> None:
        self._context_size: int | None = None
        self.outside = 0
        self.outside_peak = OutsiderPeak()
        self.held: dict[Party, int] = {}
        """Includes parties that have left, for as long as the card keeps their bytes."""
        self._blocks: list[_Block] = []
        self._falls: list[_Fall] = []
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
        self._settle_falls(now)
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
        steps = [*self._outside_steps, *(fall.size for fall in self._falls if fall.by_outsider)]
        return self.outside_peak.lives and any(_same(size, step) for step in steps)

    def _rise(self, now: float, size: int, parties: Sequence[Party]) -> None:
        waiting = {party for party in parties if party.active and party.started_at is None}
        fresh = {party for party in waiting if party.contexts}
        new_context = any(self.held.get(party, 0) < NOISE for party in fresh)
        beyond_peak = self.outside + size > self.outside_peak.value + _STEP_TOLERANCE
        if self._is_outside_step(size) and not new_context and not beyond_peak:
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
        maybe_outside = self.outside_peak.lives and not new_context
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

    def _fall(self, now: float, size: int) -> None:
        """Outsiders absorb what is not taken here; `_share_out` takes what they cannot."""
        leavers = {party for block in self._blocks for party in block.owners if _has_left(party)}
        whole = {party for party in leavers if self._is_release(size, party)}
        if whole or (leavers and _same(size, sum(map(self._sole_bytes, leavers)))):
            self._release(now, size, {min(whole, key=lambda one: one.since)} if whole else leavers)
            return
        fall = _Fall(size, now)
        self._falls.append(fall)
        if self._is_outside_step(size) and size <= self.outside:
            return
        emptied = self._emptied_by(size)
        exact = {party: blocks for party in self.held if (blocks := self._freeing(party, size))}
        outsider_could = size <= self.outside - NOISE
        if matching := [party for party in emptied if party in exact] or list(exact):
            fall.rivals = set(matching)
            blocks = exact[matching[0]]
        elif leavers:
            fall.taken = self._release(now, size, leavers)
            return
        elif emptied and not outsider_could:
            fall.rivals = set(emptied)
            blocks = self._blocks_of(emptied[0])[::-1]
        else:
            blocks = [block for block in reversed(self._blocks) if block.maybe_outside]
        fall.taken = self._take(size, blocks)
        # Bytes that came and went while their supposed owners ran on may be an outsider's.
        uncertain = sum(part + one.size for one, part in fall.taken.items() if one.maybe_outside)
        if uncertain:
            self.outside_peak.see(now, self.outside + uncertain, stands=lambda: not fall.explained)
        fall.by_outsider = bool(uncertain) or (not blocks and outsider_could and not self._counted)

    def _release(self, now: float, size: int, leavers: set[Party]) -> dict[_Block, int]:
        for party in leavers:
            party.released_at = now
        return self._take(size, [block for block in self._blocks if block.owners & leavers])

    def _is_release(self, size: int, leaver: Party) -> bool:
        """Whether `size` is all that `leaver` was charged but for what came later."""
        sums = accumulate(block.size for block in self._blocks_of(leaver))
        return any(_same(size, freed) for freed in sums)

    def _sole_bytes(self, party: Party) -> int:
        return sum(block.size for block in self._blocks if block.owners == {party})

    def _freeing(self, party: Party, size: int) -> list[_Block]:
        """The blocks that `party` would free to make a fall of just this size, if it can."""
        blocks = self._blocks_of(party)[::-1]
        sums = list(accumulate(block.size for block in blocks))
        if not sums or (not _has_left(party) and sums[-1] - size < NOISE):
            return []  # A context stays for as long as its process.
        newest = [blocks[: end + 1] for end, freed in enumerate(sums) if _same(size, freed)]
        single = [[block] for block in blocks if _same(size, block.size)]
        return next(iter(newest + single), [])

    def _emptied_by(self, size: int) -> list[Party]:
        """The parties that this fall would leave with about a context, likeliest first."""
        misfits = {
            party: misfit
            for party, held in self.held.items()
            if party.count is None and (misfit := self._context_misfit(held - size)) is not None
        }
        return sorted(misfits, key=lambda party: (party.active, misfits[party]))

    def _context_misfit(self, size: int) -> int | None:
        """How far `size` is from a context's; None if it cannot be one."""
        if self._context_size is None:
            return abs(size - _USUAL_CONTEXT) if NOISE <= size <= LARGEST_CONTEXT else None
        misfit = abs(size - self._context_size)
        return misfit if misfit <= _CONTEXT_SPREAD and size >= NOISE else None

    def _settle_falls(self, now: float) -> None:
        for party in [party for party in self.held if party.just_ended]:
            party.just_ended = False
            if party.count is None:
                self._explain_fall_by(party)
        for fall in self._falls:
            if not fall.explained and now - fall.at > COUNTER_LAG:
                if fall.by_outsider:
                    self._outside_steps.append(fall.size)
                for party in fall.rivals if len(fall.rivals) > 1 else ():
                    party.blurred = True
        self._falls = [
            fall for fall in self._falls if not fall.explained and now - fall.at <= COUNTER_LAG
        ]

    def _explain_fall_by(self, party: Party) -> None:
        """A trial often frees all but its context just before it ends."""
        guesses = []
        for fall in [fall for fall in reversed(self._falls) if not fall.explained]:
            before = sorted({*self._blocks, *fall.taken}, key=lambda block: block.at)
            own = [block for block in before if party in block.owners]
            sums = accumulate(block.size + fall.taken.get(block, 0) for block in own)
            for count, held in enumerate(sums, start=1):
                misfit = self._context_misfit(held - fall.size)
                # Its latest blocks may have been an outsider's all along.
                if misfit is not None and all(block.maybe_outside for block in own[count:]):
                    guesses.append((misfit, fall, before, own[:count], own[count:]))
        if not guesses:
            return
        _, fall, self._blocks, own, strangers = min(guesses, key=lambda guess: guess[0])
        fall.explained = True
        for block, size in fall.taken.items():
            block.size += size
        for block in strangers:
            block.owners.remove(party)
            if not block.owners:
                self._outside_steps.append(block.size)
        self._take(fall.size, reversed(own))
        if not _has_left(party) and self.is_measured(party):
            self._context_size = self._sole_bytes(party)

    def _take(self, size: int, blocks: Iterable[_Block]) -> dict[_Block, int]:
        taken = {}
        for block in blocks:
            if part := min(size, block.size):
                taken[block] = part
                block.size -= part
                size -= part
        self._drop_empty_blocks()
        return taken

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
            if party.count is None or not party.contexts:
                self._counted.pop(party, None)
                continue
            own = self._sole_bytes(party)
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
        taken = self._take(excess, reversed(blocks))
        if taken and self._falls:
            for block, size in taken.items():
                self._falls[-1].taken[block] = self._falls[-1].taken.get(block, 0) + size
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
    part, left_over = divmod(size, len(ordered))
    return {party: part + (index < left_over) for index, party in enumerate(ordered)}


def _same(size: int, other: int) -> bool:
    return abs(size - other) <= _STEP_TOLERANCE


def _has_left(party: Party) -> bool:
    return party.left_at is not None


def _is_starting(party: Party, now: float, within: float = COUNTER_LAG) -> bool:
    return party.started_at is not None and now - party.started_at < within
