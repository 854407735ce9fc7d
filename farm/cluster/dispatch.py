"""Decides where each job runs, and which of its attempts is the result.

This module uses neither Ray nor a clock, so tests can drive it step by step.

A broken GPU fails jobs just as a broken compiler does. To tell them apart, a site's failures are
held back while another site has the same hardware. If the site then passes a job, it works, and the
held failures are stored. If `STRIKES` of them accumulate first, they run again on the other site.
If they pass there, the first site gets no more jobs.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from farm.jobs import Job
from farm.jobs.endings import EXTERNAL_SIGNALS
from farm.jobs.job import Duplicate
from farm.results import Category, Result, Stage, Status
from model_zoo import ModelRef

ATTEMPTS = 3
STRIKES = 3

_MODEL_FAULTS = {
    Category.INVALID_MODEL,
    Category.UNSUPPORTED_OPERATOR,
    Category.UNSUPPORTED_ATTRIBUTE,
    Category.UNSUPPORTED_TYPE,
    Category.SHAPE,
    Category.LIMIT,
}
_MACHINE_FAULTS = {Category.DEVICE, Category.TOOLCHAIN}


@dataclass(eq=False)
class Site:
    """A failure domain: one GPU, or the cores of one node."""

    name: str
    models: set[str]
    """The models that its node has or will download. The sites of a node share this set."""
    hardware: str | None = None
    """None until its first worker is up."""
    usable: bool = True
    has_worker: bool = True
    """Whether a worker is up, or is due at any moment."""
    has_passed: bool = False
    strikes: int = 0
    """How many of its failures since its last pass have passed on another site."""
    held: list["Ticket"] = field(default_factory=list)
    """Its failed jobs whose results are not stored yet."""
    retries: int = 0
    """How many of its failed jobs are being tried again."""

    @property
    def suspended(self) -> bool:
        return len(self.held) + self.retries >= STRIKES


@dataclass(eq=False)
class Ticket:
    """A job, with its failed attempts so far."""

    number: int
    job: Job
    failures: list[tuple[Site, Result]] = field(default_factory=list)
    second_opinion: bool = False
    """Whether the job is being run again only to check its last failure on the same hardware."""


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
        self._unstarted = [Ticket(number, job) for number, job in jobs.items()]
        self._to_retry: list[Ticket] = []
        self._local = set(local)
        self._on_result = on_result
        self._on_notice = on_notice

    def take(self, site: Site, preparing: Collection[str] = ()) -> Ticket | None:
        """Jobs of the models in `preparing` come last: they would only wait for the reference."""
        self._review()
        if not site.usable:
            return None
        for ticket in self._to_retry:
            if site in self._sites_for(ticket):
                self._to_retry.remove(ticket)
                return ticket
        chosen = None if site.suspended else self._choose(site, preparing)
        if chosen is not None:
            self._unstarted.remove(chosen)
            site.models |= {chosen.job.model.name} - self._local
        return chosen

    def upcoming(self, site: Site) -> ModelRef | None:
        """The next model for the site to prefetch. Its jobs are reserved for the site's node."""
        others = self._models_elsewhere(site)
        ahead: set[str] = set()
        for ticket in self._unstarted:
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
        if isinstance(result, Duplicate):  # Nothing ran, so it says nothing about the site.
            self._record(ticket, result, site)
            return
        if not self._can_read(site, ticket) and result.stage == Stage.FETCH:
            why = f"{site.name} does not have {ticket.job.model.path}, which the driver has"
            result = dataclasses.replace(
                result, status=Status.INFRA, category=Category.NODE, message=why
            )
        if ticket.second_opinion:
            first = ticket.failures[-1][1]
            trusted = result.status.ok or (site.has_passed and result.status is not Status.INFRA)
            self._record(ticket, result if trusted else first, site)
        elif _worth_a_retry(result) and len(ticket.failures) + 1 < ATTEMPTS:
            ticket.failures.append((site, result))
            site.retries += 1
            self._to_retry.append(ticket)
        elif _may_be_the_site(result) and self._peers(site):
            ticket.failures.append((site, result))
            site.held.append(ticket)
        else:
            self._record(ticket, result, site)

        if result.status.ok:
            site.has_passed, site.strikes = True, 0
            self._accept_held(site)
        self._review()

    def retire(self, site: Site, why: str) -> None:
        if site.usable:
            site.usable = False
            self._on_notice(f"{site.name} is set aside: {why}")
            self._review()

    def _choose(self, site: Site, preparing: Collection[str]) -> Ticket | None:
        others = self._models_elsewhere(site)
        put_off = None
        for ticket in self._unstarted:
            name = ticket.job.model.name
            if name in site.models or not (name in others or self._may_be_elsewhere(name)):
                if name not in preparing:
                    return ticket
                put_off = put_off or ticket
        if put_off is not None:
            return put_off
        # Rather than idle, take over the shortest job: it has the least to download again.
        movable = (t for t in reversed(self._unstarted) if t.job.model.name not in self._local)
        return next(movable, None)

    def _may_be_elsewhere(self, name: str) -> bool:
        return name in self._local and any(site.hardware is None for site in self._working())

    def _can_read(self, site: Site, ticket: Ticket) -> bool:
        name = ticket.job.model.name
        return name not in self._local or name in site.models

    def _working(self) -> list[Site]:
        return [site for site in self.sites if site.usable and site.has_worker]

    def _models_elsewhere(self, site: Site) -> set[str]:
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
        return [site for site in able if site.has_worker and site not in tried] or able

    def _review(self) -> None:
        for site in self.sites:
            if site.held and (site.suspended or not site.usable or not self._unstarted):
                self._review_held(site)
        for ticket in [ticket for ticket in self._to_retry if not self._sites_for(ticket)]:
            if ticket.second_opinion or any(site.usable for site in self.sites):
                self._to_retry.remove(ticket)
                self._record(ticket, ticket.failures[-1][1])

    def _review_held(self, site: Site) -> None:
        categories = {ticket.failures[-1][1].category for ticket in site.held}
        trusted = site.has_passed and not site.suspended and not site.strikes
        doubtful = not trusted or categories & _MACHINE_FAULTS
        peers = self._peers(site)
        if doubtful and any(not peer.held for peer in peers):
            for ticket in site.held:
                ticket.second_opinion = True
            site.retries += len(site.held)
            self._to_retry += site.held
            site.held = []
        elif not doubtful or not self._unstarted or all(peer.suspended for peer in peers):
            self._accept_held(site)

    def _accept_held(self, site: Site) -> None:
        held, site.held = site.held, []
        for ticket in held:
            self._record(ticket, ticket.failures.pop()[1], site)

    def _record(self, ticket: Ticket, result: Result, last: Site | None = None) -> None:
        """`last` is the site of an attempt that is not among the ticket's failures."""
        self.remaining -= 1
        attempts = len(ticket.failures) + (last is not None)
        self._on_result(ticket.number, dataclasses.replace(result, attempts=attempts))
        for site, failure in ticket.failures:
            site.retries -= 1
            if result.status.ok and site is not last:
                site.strikes += 1
                if site.strikes >= STRIKES and site.usable and last is not None and last.usable:
                    site.usable = False
                    self._on_notice(
                        f"{site.name} is set aside: it fails jobs that pass elsewhere "
                        f"({failure.message})"
                    )


def _worth_a_retry(result: Result) -> bool:
    return result.status is Status.INFRA or result.signal in EXTERNAL_SIGNALS


def _may_be_the_site(result: Result) -> bool:
    settled = result.status.ok or result.status in (Status.BAD_REFERENCE, Status.INFRA)
    return not settled and result.category not in _MODEL_FAULTS
