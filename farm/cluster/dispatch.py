"""Which job runs where, and which result stands. No Ray here, and no clock.

A broken GPU fails jobs as a broken compiler does. So where there is like hardware to ask, a site's
failures are held back until it next passes a job, which clears it. If they mount up instead, they
run again elsewhere; and if they pass there, the site is set aside.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from farm.jobs import Job
from farm.results import Category, Result, Stage, Status
from model_zoo import ModelRef

ATTEMPTS = 3
STRIKES = 3

_OF_THE_MODEL = {
    Category.INVALID_MODEL,
    Category.UNSUPPORTED_OPERATOR,
    Category.UNSUPPORTED_ATTRIBUTE,
    Category.UNSUPPORTED_TYPE,
    Category.SHAPE,
    Category.LIMIT,
}
_OF_THE_MACHINE = {Category.DEVICE, Category.TOOLCHAIN}
_FROM_OUTSIDE = {"SIGKILL", "SIGTERM"}


@dataclass(eq=False)
class Site:
    """What can break by itself: one GPU, or the cores of one node."""

    name: str
    models: set[str]
    """Those that its node has, or is to get. Shared by the sites of a node."""
    hardware: str | None = None
    """None until its first worker is up."""
    usable: bool = True
    manned: bool = True
    """Whether a worker is up, or is due at any moment."""
    has_passed: bool = False
    strikes: int = 0
    held: list["Ticket"] = field(default_factory=list)
    doubts: int = 0
    """Its failures that are being tried again."""

    @property
    def suspended(self) -> bool:
        return len(self.held) + self.doubts >= STRIKES


@dataclass(eq=False)
class Ticket:
    number: int
    job: Job
    failures: list[tuple[Site, Result]] = field(default_factory=list)
    second_opinion: bool = False
    """Whether the last failure stands, unless like hardware passes the job."""


class Dispatcher:
    def __init__(
        self,
        jobs: Mapping[int, Job],
        *,
        local: Iterable[str] = (),
        on_result: Callable[[int, Result], None],
        on_notice: Callable[[str], None],
    ) -> None:
        """Jobs start in the order given. `local` models are files that a node may not have."""
        self.sites: list[Site] = []
        self.remaining = len(jobs)
        self._fresh = [Ticket(number, job) for number, job in jobs.items()]
        self._again: list[Ticket] = []
        self._local = set(local)
        self._on_result = on_result
        self._on_notice = on_notice

    def take(self, site: Site) -> Ticket | None:
        self._review()
        if not site.usable:
            return None
        for ticket in self._again:
            if site in self._sites_for(ticket):
                self._again.remove(ticket)
                return ticket
        chosen = None if site.suspended else self._choose(site)
        if chosen is not None:
            self._fresh.remove(chosen)
            site.models |= {chosen.job.model.name} - self._local
        return chosen

    def upcoming(self, site: Site) -> ModelRef | None:
        """The next model for the site to download, which from now on is the site's."""
        others = self._held_elsewhere(site)
        ahead: set[str] = set()
        for ticket in self._fresh:
            model = ticket.job.model
            if model.name in site.models:
                ahead.add(model.name)
                if len(ahead) > 1:
                    break
            elif model.name not in others and model.download_size:
                site.models.add(model.name)
                return model
        return None

    def finish(self, site: Site, ticket: Ticket, result: Result) -> None:
        if not self._can_read(site, ticket) and result.stage == Stage.FETCH:
            why = f"{site.name} does not have {ticket.job.model.path}, which the driver has"
            result = dataclasses.replace(
                result, status=Status.INFRA, category=Category.NODE, message=why
            )
        if ticket.second_opinion:
            first = ticket.failures[-1][1]
            trusted = result.status.ok or (site.has_passed and result.status is not Status.INFRA)
            self._settle(ticket, result if trusted else first, site)
        elif _worth_a_retry(result) and len(ticket.failures) + 1 < ATTEMPTS:
            ticket.failures.append((site, result))
            site.doubts += 1
            self._again.append(ticket)
        elif _may_be_the_site(result) and self._peers(site):
            ticket.failures.append((site, result))
            site.held.append(ticket)
        else:
            self._settle(ticket, result, site)

        if result.status.ok:
            site.has_passed, site.strikes = True, 0
            self._accept_held(site)
        self._review()

    def retire(self, site: Site, why: str) -> None:
        if site.usable:
            site.usable = False
            self._on_notice(f"{site.name} is set aside: {why}")
            self._review()

    def _choose(self, site: Site) -> Ticket | None:
        others = self._held_elsewhere(site)
        for ticket in self._fresh:
            name = ticket.job.model.name
            if name in site.models or not (name in others or self._may_be_elsewhere(name)):
                return ticket
        # Rather than idle, take over the shortest job: it has the least to download again.
        movable = (t for t in reversed(self._fresh) if t.job.model.name not in self._local)
        return next(movable, None)

    def _may_be_elsewhere(self, name: str) -> bool:
        return name in self._local and any(site.hardware is None for site in self._working())

    def _can_read(self, site: Site, ticket: Ticket) -> bool:
        name = ticket.job.model.name
        return name not in self._local or name in site.models

    def _working(self) -> list[Site]:
        return [site for site in self.sites if site.usable and site.manned]

    def _held_elsewhere(self, site: Site) -> set[str]:
        others = {id(s.models): s.models for s in self._working() if s.models is not site.models}
        return set().union(*others.values())

    def _peers(self, site: Site) -> list[Site]:
        alike = (other for other in self._working() if other.hardware in (site.hardware, None))
        return [other for other in alike if other is not site]

    def _sites_for(self, ticket: Ticket) -> list[Site]:
        """Where a failed job may run again."""
        tried = [site for site, _ in ticket.failures]
        if ticket.second_opinion:
            return [site for site in self._peers(tried[-1]) if self._can_read(site, ticket)]
        able = [site for site in self.sites if site.usable and self._can_read(site, ticket)]
        return [site for site in able if site.manned and site not in tried] or able

    def _review(self) -> None:
        for site in self.sites:
            if site.held and (site.suspended or not site.usable or not self._fresh):
                self._review_held(site)
        for ticket in [ticket for ticket in self._again if not self._sites_for(ticket)]:
            if ticket.second_opinion or any(site.usable for site in self.sites):
                self._again.remove(ticket)
                self._settle(ticket, ticket.failures[-1][1])

    def _review_held(self, site: Site) -> None:
        categories = {ticket.failures[-1][1].category for ticket in site.held}
        trusted = site.has_passed and not site.suspended and not site.strikes
        doubtful = not trusted or categories & _OF_THE_MACHINE
        peers = self._peers(site)
        if doubtful and any(not peer.held for peer in peers):
            for ticket in site.held:
                ticket.second_opinion = True
            site.doubts += len(site.held)
            self._again += site.held
            site.held = []
        elif not doubtful or not self._fresh or all(peer.suspended for peer in peers):
            self._accept_held(site)

    def _accept_held(self, site: Site) -> None:
        held, site.held = site.held, []
        for ticket in held:
            self._settle(ticket, ticket.failures.pop()[1], site)

    def _settle(self, ticket: Ticket, result: Result, last: Site | None = None) -> None:
        """`last` is the site of an attempt that is not among the ticket's failures."""
        self.remaining -= 1
        attempts = len(ticket.failures) + (last is not None)
        self._on_result(ticket.number, dataclasses.replace(result, attempts=attempts))
        for site, failure in ticket.failures:
            site.doubts -= 1
            if result.status.ok and site is not last:
                site.strikes += 1
                if site.strikes >= STRIKES and site.usable and last is not None and last.usable:
                    site.usable = False
                    self._on_notice(
                        f"{site.name} is set aside: it fails jobs that pass elsewhere "
                        f"({failure.message})"
                    )


def _worth_a_retry(result: Result) -> bool:
    return result.status is Status.INFRA or result.signal in _FROM_OUTSIDE


def _may_be_the_site(result: Result) -> bool:
    settled = result.status.ok or result.status in (Status.BAD_REFERENCE, Status.INFRA)
    return not settled and result.category not in _OF_THE_MODEL
