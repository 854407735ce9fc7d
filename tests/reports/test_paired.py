"""The statistics of `farm check`, on simulated timings, and the kernels behind a change."""

import math
import random

import pytest

from reports.kernels import kernel_changes
from reports.paired import Speed, Timing


def settle(rng, ratio, process_noise, most_rounds=12):
    """Each process has a speed of its own, the machine has two, and a third of calls are hit."""

    def call(ms):
        return ms * math.exp(rng.gauss(0, 0.02)) * (1 + (rng.random() < 0.3) * 3 * rng.random())

    rounds = []
    while len(rounds) < most_rounds:
        base, candidate = (10 * each * math.exp(rng.gauss(0, process_noise)) for each in (1, ratio))
        speeds = [rng.choice([1, 1.4]) for _ in range(24)]
        rounds.append([(call(base * speed), call(candidate * speed)) for speed in speeds])
        if (speed := Timing.of(rounds, 1.05).speed) is not Speed.UNSETTLED:
            break
    return speed


@pytest.mark.parametrize("process_noise", [0.005, 0.02, 0.04])
def test_unchanged_code_seldom_raises_an_alarm(process_noise):
    rng = random.Random(1)
    assert sum(settle(rng, 1, process_noise) is Speed.SLOWER for _ in range(200)) <= 2


@pytest.mark.parametrize(("ratio", "speed"), [(1.1, Speed.SLOWER), (0.9, Speed.FASTER)])
def test_a_change_of_a_tenth_is_found(ratio, speed):
    rng = random.Random(2)
    assert sum(settle(rng, ratio, 0.015) is speed for _ in range(100)) >= 97


def test_a_large_change_is_settled_however_much_the_rounds_differ():
    rounds = [[(1.0, ratio)] * 4 for ratio in (1.6, 9, 3)]
    assert Timing.of(rounds, 1.05).speed is Speed.SLOWER


def test_a_microsecond_is_no_slowdown():
    assert Timing.of([[(0.010, 0.011)] * 4] * 3, 1.05).speed is Speed.SAME


def kernels(**given):
    return [{"name": name, "ms": ms, "nodes": nodes.split()} for name, (ms, nodes) in given.items()]


def test_kernels_are_matched_by_their_nodes_and_ranked_by_cost():
    before = kernels(fused=(4, "conv relu"), a=(2, "gemm"), b=(9, "pool"), pad=(0.5, "pad"))
    after = kernels(
        conv=(4, "conv"), relu=(3, "relu"), a2=(3, "gemm"), b2=(9.3, "pool"), copy=(2, "reshape")
    )
    assert [(c.change, c.before, c.after, c.cost_ms) for c in kernel_changes(before, after)] == [
        ("replaced", ("fused",), ("conv", "relu"), 3),
        ("appeared", (), ("copy",), 2),
        ("slower", ("a",), ("a2",), 1),
        ("went", ("pad",), (), -0.5),
    ]
    assert kernel_changes(None, after) == ()
