"""The dispatcher, driven by simulated sites."""

import random

import pytest

from farm.cluster.dispatch import Dispatcher, Site
from farm.cluster.pool import divide
from farm.jobs import Job
from farm.results import Status
from model_zoo import ModelRef, Origin
from model_zoo.refs import RemoteFile

PASS = {"status": Status.PASS}
CRASH = {"status": Status.CRASH, "category": "crash", "signal": "SIGSEGV", "message": "segv"}
FAULT = {"status": Status.ERROR, "category": "device", "message": "ECC error"}
REFUSED = {"status": Status.ERROR, "category": "unsupported_operator", "message": "Foo"}
LOST = {"status": Status.INFRA, "category": "node", "message": "lost"}


class Night:
    def __init__(self, models, sites, local=()):
        """`sites` maps a name to its hardware and the models that it has."""
        files = (RemoteFile("f", 1),)
        refs = [ModelRef(name=n, source=n, origin=Origin.HUB, path=n, files=files) for n in models]
        self.jobs = [Job(model=ref, precision=p) for ref in refs for p in ("fp32", "fp16")]
        self.results, self.notices, self.ran = {}, [], []
        self.dispatcher = Dispatcher(
            dict(enumerate(self.jobs)),
            local=local,
            on_result=self.store,
            on_notice=self.notices.append,
        )
        self.dispatcher.sites += [Site(n, set(has), kind) for n, (kind, has) in sites.items()]

    def store(self, number, result):
        assert number not in self.results
        self.results[number] = result

    def play(self, behave, seed=None):
        """Sites take turns; with a seed, they finish in a random order."""
        order, running = random.Random(seed), {}
        while self.dispatcher.remaining:
            for site in self.dispatcher.sites:
                if site not in running and (ticket := self.dispatcher.take(site)):
                    running[site] = ticket
            if not running:
                assert not self.dispatcher.remaining, "jobs remain, and no site takes one"
                break
            site = next(iter(running)) if seed is None else order.choice(list(running))
            ticket = running.pop(site)
            self.ran.append((site.name, ticket.job.model.name))
            fields = behave(site.name, ticket.job.model.name)
            result = ticket.job.result(hardware=site.hardware, host=site.name, **fields)
            self.dispatcher.finish(site, ticket, result)
        assert sorted(self.results) == list(range(len(self.jobs)))
        return self

    def statuses(self):
        return {(result.model, result.status.value) for result in self.results.values()}


MODELS = [f"m{i}" for i in range(12)]
TWO = {"good": ("gpu", ()), "bad": ("gpu", ())}


def test_a_models_jobs_run_on_the_node_that_has_it():
    night = Night("abcd", {"1": ("gpu", "bd"), "2": ("gpu", "ac")}).play(lambda *_: PASS)
    assert set(night.ran) == {("1", "b"), ("1", "d"), ("2", "a"), ("2", "c")}


def test_a_new_model_is_downloaded_by_one_node():
    night = Night(MODELS, TWO).play(lambda *_: PASS)
    assert len(set(night.ran)) == len(MODELS)


def test_an_idle_node_takes_over_the_shortest_jobs():
    night = Night("abcd", {"full": ("gpu", "abcd"), "new": ("gpu", "")}).play(lambda *_: PASS)
    assert {model for site, model in night.ran if site == "new"} == {"c", "d"}


def test_the_next_model_is_fetched_ahead_by_the_node_that_will_run_it():
    dispatcher = Night("abcd", TWO).dispatcher
    first, second = dispatcher.sites
    assert dispatcher.take(first).job.model.name == "a"
    assert dispatcher.upcoming(first).name == "b"
    assert dispatcher.upcoming(first) is None
    assert dispatcher.take(second).job.model.name == "c"


def test_a_local_file_runs_only_where_it_is():
    night = Night("ab", {"1": ("cpu", ""), "2": ("cpu", "ab")}, local="ab").play(lambda *_: PASS)
    assert {site for site, _ in night.ran} == {"2"}


def test_a_local_file_that_no_node_has_is_the_farms_trouble():
    missing = {"status": Status.ERROR, "stage": "fetch", "category": "invalid_model"}
    night = Night("a", {"1": ("cpu", "")}, local="a").play(lambda *_: missing)
    assert night.statuses() == {("a", "infra")}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("failure", [CRASH, FAULT, LOST], ids=["crash", "fault", "lost"])
def test_a_site_that_fails_everything_leaves_no_trace_in_the_results(failure, seed):
    night = Night(MODELS, TWO).play(lambda site, _: failure if site == "bad" else PASS, seed)
    assert night.statuses() == {(model, "pass") for model in MODELS}
    assert [notice.split(":")[0] for notice in night.notices] == ["bad is set aside"]


@pytest.mark.parametrize("seed", range(20))
def test_a_compiler_that_fails_everywhere_sets_no_site_aside(seed):
    night = Night(MODELS, TWO).play(lambda *_: CRASH, seed)
    assert night.statuses() == {(model, "crash") for model in MODELS}
    assert not night.notices


def test_failures_on_one_kind_of_hardware_stand():
    sites = {"amd": ("gfx942", ()), "nvidia": ("sm_90", ())}
    night = Night(MODELS, sites).play(lambda site, _: CRASH if site == "amd" else PASS)
    outcomes = {(result.hardware, result.status) for result in night.results.values()}
    assert outcomes == {("gfx942", "crash"), ("sm_90", "pass")}
    assert len(night.ran) == len(night.jobs)


def test_a_crash_between_passes_is_not_hidden_by_a_second_try():
    night = Night(MODELS, TWO).play(lambda _, model: CRASH if model == "m3" else PASS)
    assert ("m3", "crash") in night.statuses()
    assert len(night.ran) == len(night.jobs)


def test_infra_is_tried_three_times_and_then_stands():
    night = Night("a", {"1": ("cpu", ())}).play(lambda *_: LOST)
    assert [(r.status, r.attempts) for r in night.results.values()] == [("infra", 3)] * 2


@pytest.mark.parametrize("seed", range(200))
def test_every_job_gets_one_result_whatever_happens(seed):
    chance = random.Random(seed)
    sites = {str(i): (chance.choice("AAB"), chance.sample(MODELS, 3)) for i in range(seed % 4 + 1)}
    night = Night(MODELS, sites, local=MODELS[:2])
    odds = {name: [chance.random() ** 3 for _ in range(5)] for name in sites}

    def behave(site, _):
        usable = [each for each in night.dispatcher.sites if each.usable]
        if len(usable) > 1 and chance.random() < 0.03:
            night.dispatcher.retire(chance.choice(usable), "gone")
        return chance.choices([PASS, CRASH, FAULT, REFUSED, LOST], odds[site])[0]

    night.play(behave, seed)
    assert any(site.usable for site in night.dispatcher.sites)


@pytest.mark.parametrize(
    ("cpus", "gpus", "cores", "workers", "expected"),
    [
        (2, None, None, None, (1, 2)),
        (64, None, None, None, (16, 4)),
        (2, None, None, 2, (2, 1)),
        (2, None, 1, None, (2, 1)),
        (2, None, 4, None, (0, 4)),
        (0, None, None, None, (0, 1)),
        (64, 8, None, None, (8, 8)),
        (64, 8, 2, None, (8, 2)),
        (64, 0, None, None, (0, 64)),
    ],
)
def test_a_node_is_divided_among_jobs(cpus, gpus, cores, workers, expected):
    assert divide(cpus, gpus, cores, workers) == expected
