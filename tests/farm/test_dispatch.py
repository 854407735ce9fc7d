"""The dispatcher, driven by simulated sites."""

import random

import pytest

from farm.cluster.dispatch import Dispatcher, Site
from farm.cluster.division import Division, divide_cores, divide_gpus, usual_jobs_per_gpu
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


def test_a_job_that_would_only_wait_for_its_models_reference_comes_last():
    refs = [ModelRef(name=name, source=name, origin=Origin.STARTER, path=name) for name in "aab"]
    jobs = {number: Job(model=ref) for number, ref in enumerate(refs)}
    dispatcher = Dispatcher(jobs, on_result=pytest.fail, on_notice=pytest.fail)
    dispatcher.sites.append(site := Site("gpu", set()))
    assert [dispatcher.take(site, busy).number for busy in ("", "a", "ab")] == [0, 2, 1]


@pytest.mark.parametrize(
    ("cpus", "cores", "at_once", "expected"),
    [
        (2, None, None, (1, 2)),
        (64, None, None, (16, 4)),
        (2, None, 2, (2, 1)),
        (2, 1, None, (2, 1)),
        (2, 4, None, (0, 4)),
        (0, None, None, (0, 1)),
    ],
)
def test_a_nodes_cores_are_divided_among_jobs(cpus, cores, at_once, expected):
    assert divide_cores(cpus, cores, at_once) == Division(expected[0], 1, expected[1])


@pytest.mark.parametrize(
    ("engine", "cpus", "gpus", "gibibytes", "cores", "at_once", "expected"),
    [
        ("compiler", 16, 1, 128, None, None, (1, 16, 1)),
        ("compiler", 64, 1, 128, None, None, (1, 16, 4)),
        ("compiler", 64, 8, 512, None, None, (8, 8, 1)),
        ("compiler", 64, 8, 512, 2, None, (8, 4, 2)),
        ("compiler", 16, 1, 8, None, None, (1, 4, 4)),
        ("compiler", 16, 1, 1, None, None, (1, 1, 16)),
        ("compiler", 16, 1, 128, None, 1, (1, 1, 16)),
        ("compiler", 64, 8, 512, None, 8, (8, 1, 8)),
        ("compiler", 2, 4, 64, None, None, (2, 1, 1)),
        ("compiler", 64, 0, 64, None, None, (0, 1, 1)),
        ("onnxruntime", 64, 8, 512, None, None, (8, 1, 8)),
    ],
)
def test_jobs_share_a_gpu_within_the_nodes_cores_and_memory(
    engine, cpus, gpus, gibibytes, cores, at_once, expected
):
    per_gpu = usual_jobs_per_gpu(engine, at_once, gpus)
    assert divide_gpus(cpus, gpus, gibibytes << 30, cores, per_gpu) == Division(*expected)
