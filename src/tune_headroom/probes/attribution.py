"""Whose bytes are on a card.

A process that NVML lists is charged to the tenant with that pid or, where the pids are another
namespace's, to the tenant that began to use CUDA as it appeared. Bytes that NVML puts down to no
process go to `card_total`.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from tune_headroom.core.holder import Holder
from tune_headroom.probes.card_total import (
    LARGEST_CONTEXT,
    LONGEST_RELEASE,
    CardTotal,
    Party,
    split,
)
from tune_headroom.probes.cuda_clients import CudaClients
from tune_headroom.probes.nvml import CardReading
from tune_headroom.probes.outsider_peak import COUNTER_LAG, NOISE, OutsiderPeak
from tune_headroom.units import MiB

UNNAMED = "processes that the driver does not name"
_RECOUNT_SECONDS = 1.0
_DRIVER_BYTES_PER_PROCESS = 16 * MiB  # In the total but not in the list; 8 MiB on an H200.


@dataclass(frozen=True, slots=True)
class Tenant:
    """One of our workers that is assigned to the card, for as long as its processes live."""

    pids: frozenset[int]
    own_count: int | None = None
    """`FrameworkUse.held`, at most a second or two old."""
    active: bool = True
    """Its user code has been let run."""
    since: float | None = None
    """When its trial began, if that was before it was known to be on this card."""


@dataclass(frozen=True, slots=True)
class Shares:
    held: dict[str, int]
    """Bytes for every tenant, CUDA context included."""
    certain: set[str]
    """The tenants whose figure is a measurement good enough to learn sizes from."""
    outsiders: list[Holder]
    needs_solo_start: bool
    """Only changes in the total tell tenants apart, so they must start one at a time."""


@dataclass(eq=False, slots=True)
class _Listing:
    """A process in NVML's list."""

    name: str
    local: bool
    """Its pid means the same process here."""
    since: float
    size: int | None = None
    checked: bool = False
    owners: set[Party] = field(default_factory=set)
    """The tenants that it may belong to; none for an outsider."""
    peak: OutsiderPeak = field(default_factory=OutsiderPeak)


class CardLedger:
    """Follows one card. Update it ten or more times a second."""

    def __init__(self, clients: CudaClients | None = None) -> None:
        self._clients = clients or CudaClients()
        self._parties: dict[str, Party] = {}
        self._listings: dict[int, _Listing] = {}
        self._total = CardTotal()
        self._lists_tenants = False
        self._gives_sizes = False
        self._free = 0
        self._counted_at = 0.0

    def update(self, now: float, card: CardReading, tenants: Mapping[str, Tenant]) -> Shares:
        newcomers = bool(tenants.keys() - self._parties.keys())
        self._follow_tenants(now, tenants)
        # Looking into /proc is dear, and can tell us little while the card stands still.
        moved, self._free = card.free != self._free, card.free
        self._count_contexts(now, moved or newcomers)
        unlisted = [
            (_owner_name(listing), listing.size or 0)
            for listing in map(self._listings.pop, self._listings.keys() - card.processes.keys())
        ]
        arrived = self._follow_listings(now, card.processes)
        listed = self._listed_bytes()
        self._total.update(
            now,
            _unlisted_bytes(card),
            self._unmeasured_parties(now, listed, moved),
            unlisted=unlisted,
            outsider_arrived=any(new.size is None and not new.owners for new in arrived),
        )
        held = {
            key: listed.get(party, 0) + self._total.held.get(party, 0)
            for key, party in self._parties.items()
        }
        return Shares(
            held=held,
            certain={key for key, party in self._parties.items() if self._is_certain(party)},
            outsiders=self._outsiders(now),
            needs_solo_start=not self._gives_sizes and not card.unified,
        )

    def unclaimed(self) -> dict[int, float]:
        """When each process was first listed that has another namespace's pid, and no tenant."""
        return {
            pid: one.since for pid, one in self._listings.items() if not (one.local or one.owners)
        }

    def listed(self, key: str) -> float:
        """How many listed processes are a tenant's. One that may be another's counts in part."""
        party = self._parties.get(key)
        return sum(1 / len(one.owners) for one in self._listings_of(party)) if party else 0.0

    def _follow_tenants(self, now: float, tenants: Mapping[str, Tenant]) -> None:
        gone = [self._parties.pop(key) for key in self._parties.keys() - tenants.keys()]
        for key, tenant in tenants.items():
            if key not in self._parties:
                # A reused actor under a new name keeps what it holds.
                former = next((party for party in gone if party.pids & tenant.pids), None)
                if former:
                    gone.remove(former)
                    former.name, former.active, former.just_ended = key, False, former.active
                self._parties[key] = former or Party(key, since=tenant.since or now)
            party = self._parties[key]
            if tenant.active and not party.active:
                party.started_at = None
            party.just_ended |= party.active and not tenant.active
            party.pids, party.count, party.active = tenant.pids, tenant.own_count, tenant.active
        for party in gone:
            party.just_ended = party.active and party.left_at is None
            party.left_at = now

    def _count_contexts(self, now: float, moved: bool) -> None:
        due = now - self._counted_at >= _RECOUNT_SECONDS
        if due:
            self._counted_at = now
        for party in self._parties.values():
            listings = self._listings_of(party)
            if any(listing.local and listing.size is not None for listing in listings):
                continue
            unchecked = any(not listing.checked and not listing.local for listing in listings)
            if (due and unchecked) or (
                not party.contexts and party.active and (moved or due or party.count)
            ):
                found = sum(map(self._clients.has_context, party.pids))
                party.contexts = max(found, bool(party.count), bool(party.contexts))

    def _follow_listings(self, now: float, processes: Mapping[int, int | None]) -> list[_Listing]:
        """Bring the listings and their owners up to date, and return the new ones."""
        new = {pid: self._look_up(now, pid) for pid in processes.keys() - self._listings.keys()}
        self._listings |= new
        by_pid = {pid: party for party in self._parties.values() for pid in party.pids}
        for pid, listing in self._listings.items():
            listing.size = processes[pid]
            if listing.local and pid in by_pid:
                listing.owners = {by_pid[pid]}
            listing.owners -= {
                party
                for party in listing.owners
                if party.left_at is not None and now - party.left_at > LONGEST_RELEASE
            }
        if foreign := [listing for listing in new.values() if not listing.local]:
            candidates = self._awaiting_listing()
            for listing in foreign:
                listing.owners = set(candidates)
        self._check_foreign_owners(now)
        self._match_latecomers()
        self._narrow_foreign_owners()
        if any(listing.owners for listing in self._listings.values()):
            self._lists_tenants = True
        if processes:
            self._gives_sizes = None not in processes.values()
        return list(new.values())

    def _look_up(self, now: float, pid: int) -> _Listing:
        """A listed pid is some other namespace's unless the process of that number uses a GPU."""
        local = self._clients.opens_gpu(pid)
        name = self._clients.name(pid) if local else None
        return _Listing(name or "a process outside this container", local, since=now)

    def _listings_of(self, party: Party) -> list[_Listing]:
        return [listing for listing in self._listings.values() if party in listing.owners]

    def _cuda_processes(self, party: Party) -> int:
        return max(sum(map(self._clients.started_cuda, party.pids)), bool(party.count))

    def _awaiting_listing(self) -> set[Party]:
        """The tenants that a new foreign pid may belong to: first of all, those with none yet."""
        known = {
            party: sum(listing.owners == {party} for listing in self._listings.values())
            for party in self._parties.values()
            if party.active
        }
        awaiting = {party for party, count in known.items() if count < self._cuda_processes(party)}
        return {party for party in awaiting if not known[party]} or awaiting

    def _check_foreign_owners(self, now: float) -> None:
        """A tenant keeps a foreign pid only if it has since made a context to go with it."""
        for listing in self._listings.values():
            if listing.local or listing.checked or now - listing.since < COUNTER_LAG:
                continue
            for party in [party for party in listing.owners if party.left_at is None]:
                kept = sum(one.checked and one.owners == {party} for one in self._listings.values())
                if kept >= party.contexts:
                    listing.owners.remove(party)
            listing.checked = True

    def _match_latecomers(self) -> None:
        """We may hear of a tenant's process, or see its context, only after its pid is listed."""
        for party in self._parties.values():
            if party.contexts and party.left_at is None and not self._listings_of(party):
                unowned = [
                    listing
                    for listing in self._listings.values()
                    if not listing.local and not listing.owners and listing.since >= party.since
                ]
                if unowned:
                    unowned[-1].owners = {party}

    def _narrow_foreign_owners(self) -> None:
        foreign = [listing for listing in self._listings.values() if not listing.local]
        for listing in foreign:
            # With no more such pids left than living tenants, none of them is a dead one's.
            living = {party for party in listing.owners if party.left_at is None}
            alike = [other for other in foreign if other.owners == listing.owners]
            for other in alike if len(alike) <= len(living) else ():
                other.owners = set(living)
        for party in self._parties.values() if foreign else ():
            listings = self._listings_of(party)
            keep = [listing for listing in listings if listing.local]
            if not keep and (len(listings) > 1 or any(len(one.owners) > 1 for one in listings)):
                fits = [listing for listing in listings if self._fits_count(listing, party)]
                sole = [listing for listing in listings if listing.owners == {party}]
                if len(fits) == 1:
                    fits[0].owners = {party}
                    sole = fits
                if len(sole) == 1 and party.contexts <= 1:
                    keep = sole
            for listing in listings if keep else ():
                if listing not in keep:
                    listing.owners.discard(party)

    def _fits_count(self, listing: _Listing, party: Party) -> bool:
        if not party.count or listing.size is None:
            return False
        return 0 <= listing.size - party.count <= LARGEST_CONTEXT

    def _listed_bytes(self) -> dict[Party, int]:
        listed: dict[Party, int] = {}
        for listing in self._listings.values():
            if listing.size is not None and listing.owners:
                for party, size in split(listing.size, listing.owners).items():
                    listed[party] = listed.get(party, 0) + size
        return listed

    def _unmeasured_parties(self, now: float, listed: Container[Party], moved: bool) -> list[Party]:
        """The tenants that may hold bytes for which NVML gives no size."""
        parties = []
        for party in self._parties.values():
            if party in listed:
                continue
            if moved:
                self._notice_death(now, party)
            may_hold = self._listings_of(party) or (
                not self._lists_tenants and (party.seen_with_cuda or party.contexts)
            )
            if may_hold and party.left_at is None:
                parties.append(party)
        return parties

    def _notice_death(self, now: float, party: Party) -> None:
        """A tenant's release may reach us before the news of its exit."""
        if any(map(self._clients.started_cuda, party.pids)):
            party.seen_with_cuda = True
            if party.left_at is not None:  # It has started another process.
                party.left_at = party.released_at = party.started_at = None
        elif party.seen_with_cuda and party.left_at is None:
            party.left_at, party.just_ended = now, party.active

    def _is_certain(self, party: Party) -> bool:
        sized = [listing for listing in self._listings_of(party) if listing.size is not None]
        if not sized:
            return party.left_at is None and self._total.is_measured(party)
        if all(listing.local for listing in sized):
            return True
        return all(listing.owners == {party} for listing in sized) and len(sized) <= party.contexts

    def _outsiders(self, now: float) -> list[Holder]:
        holders, unsized = [], []
        present = set(self._parties.values())
        for pid, listing in self._listings.items():
            local_pid = pid if listing.local else None
            if listing.size is None:
                if not listing.owners:
                    unsized.append((listing.name, local_pid))
            elif not listing.owners:
                listing.peak.see(now, listing.size)
                holders.append(Holder(listing.name, pid, listing.size, listing.peak.value))
            else:
                holders += _late(split(listing.size, listing.owners), present, local_pid)
        holders += _late(self._total.held, present, None)
        if self._total.outside_peak.value >= NOISE:
            name, only_pid = unsized[0] if len(unsized) == 1 else (UNNAMED, None)
            peak = self._total.outside_peak.value
            holders.append(Holder(name, only_pid, self._total.outside, peak))
        return holders


def _unlisted_bytes(card: CardReading) -> int:
    sizes = [size for size in card.processes.values() if size is not None]
    unlisted = card.total - card.free - sum(sizes)
    return unlisted if unlisted > len(sizes) * _DRIVER_BYTES_PER_PROCESS else 0


def _owner_name(listing: _Listing) -> str:
    return " or ".join(sorted(party.name for party in listing.owners)) or listing.name


def _late(held: Mapping[Party, int], present: set[Party], pid: int | None) -> list[Holder]:
    return [
        Holder(f"{party.name} (exited, not yet released)", pid, size, size)
        for party, size in held.items()
        if party not in present and size
    ]
