"""The controller of `pool(flow, "auto")`, on a simulated clock. Times are in round trips."""

from statistics import median

import pytest
from support.simulated_pool import Simulation

from pipeflow.compose.pool import sizing
from pipeflow.compose.pool.sizing import Sizer


def settled(capacity, delays="exponential", **settings):
    """Several pools, 100 round trips old. Small ones are cheap, and have the most luck."""
    seeds = range(1000, 1000 + max(min(120 // capacity, 10), 1))
    return [Simulation(capacity, delays, seed, **settings).run(100) for seed in seeds]


def assert_near_the_knee(pools, round_trips=150, most=2):
    for pool in pools:
        pool.run(round_trips)
    assert median(pool.use for pool in pools) >= 0.9
    assert min(pool.use for pool in pools) >= 0.85
    # So few calls leave room for luck: of ten small pools, one may be somewhat too large.
    sizes = sorted(pool.mean_size / pool.capacity for pool in pools)
    assert sizes[-1 - len(pools) // 10] <= most
    assert sizes[-1] <= 1.25 * most


@pytest.mark.parametrize("delays", ["equal", "uniform", "exponential", "lognormal"])
@pytest.mark.parametrize("capacity", [4, 11, 40, 130, 400])
def test_it_finds_the_knee_within_100_round_trips(capacity, delays):
    assert_near_the_knee(settled(capacity, delays), 150 if capacity < 100 else 50)


@pytest.mark.parametrize("capacity", [20, 200])
@pytest.mark.parametrize("at", [2, 8, 20, 30, 36, 42, 70])
def test_a_pause_of_the_machine_does_not_mislead_it(capacity, at):
    assert_near_the_knee([Simulation(capacity, seed=at).run(at).freeze(8).run(100 - at)], 60)


def test_slow_first_calls_do_not_mislead_it():
    pools = [Simulation(30, seed=seed, slowness=3).run(30) for seed in range(4)]
    for pool in pools:
        pool.slowness = 1
        pool.run(100)
    assert_near_the_knee(pools, 60)


def test_the_knee_includes_the_calls_that_are_on_their_way():
    for pool in settled(20, travel=2):
        pool.run(200).run(300)
        assert pool.use >= 0.9
        assert pool.mean_size <= 2 * 60


@pytest.mark.parametrize("refusal", [None, 0.05])
@pytest.mark.parametrize("capacity", [12, 60])
def test_it_follows_capacity_down_and_up(capacity, refusal):
    pools = settled(capacity, refusal=refusal)
    for changed in capacity // 2, capacity:
        for pool in pools:
            pool.capacity = changed
            pool.run(100)
        assert_near_the_knee(pools)


@pytest.mark.parametrize("slowness", [0.3, 4])
def test_a_change_of_speed_is_not_taken_for_one_of_capacity(slowness):
    pools = settled(30)
    for pool in pools:
        pool.slowness = slowness
        pool.run(100 * slowness)
    assert_near_the_knee(pools, 150 * slowness)


@pytest.mark.parametrize(
    "failure",
    [
        {"refusal": 0.001},
        {"refusal": 1},
        {"refusal": 0.05, "retries": 3},
        {"delays": "uniform", "timeout": 1.7},
    ],
    ids=str,
)
@pytest.mark.parametrize("capacity", [4, 25, 150])
def test_it_keeps_below_the_size_at_which_calls_fail(capacity, failure):
    pools = settled(capacity, **failure)
    assert_near_the_knee(pools)
    assert median(pool.failing for pool in pools) < 0.05
    assert max(pool.run(4000 / capacity).failing for pool in pools) < 0.05
    assert any(pool.run(7).sizer.reason == sizing.FAILING for pool in pools * 4)


@pytest.mark.parametrize("capacity", [1, 2, 3])
def test_a_service_may_refuse_even_the_first_size(capacity):
    for pool in settled(capacity, refusal=0.1):
        pool.run(300).run(600)
        assert pool.failing < 0.05
        assert pool.use > 0.85


@pytest.mark.parametrize("bad", [0.02, 0.15, 0.4])
@pytest.mark.parametrize("from_the_start", [True, False])
def test_bad_records_do_not_shrink_it(bad, from_the_start):
    pools = settled(30, bad=bad * from_the_start)
    for pool in pools:
        pool.bad = bad
        pool.run(50)
    assert_near_the_knee(pools)


def test_a_service_that_the_first_size_overloads_is_let_recover():
    for seed in 0, 1, 2, 80579, 628514:  # The last two have over 40% fail at the first size.
        pool = Simulation(3, "uniform", seed, timeout=1.55).run(500).run(500)
        assert pool.failing < 0.1


def test_a_burst_of_failures_is_soon_forgotten():
    pool = Simulation(300, "equal", refusal=2).run(100)
    pool.capacity = 100
    pool.run(8).capacity = 450
    assert pool.run(150).run(50).use >= 0.9


def test_refusals_are_told_from_bad_records():
    pools = settled(30, bad=0.15, refusal=0.05)
    assert_near_the_knee(pools)
    assert max(pool.failing for pool in pools) < 0.15 + 0.05


def test_it_does_not_grow_in_an_outage_and_recovers_after_it():
    pools = settled(30)
    for pool in pools:
        pool.bad, pool.capacity = 1, 10_000
        assert max(pool.run(400).sizes) <= 100
        pool.bad, pool.capacity = 0, 30
        pool.run(100)
    assert_near_the_knee(pools)


@pytest.mark.parametrize("delays", ["equal", "exponential"])
def test_it_stays_small_if_calls_run_one_at_a_time(delays):
    for pool in settled(1, delays):
        assert pool.run(300).run(1000).mean_size < sizing.FIRST_SIZE + 1


@pytest.mark.parametrize("at_once", [1, 10, 50])
def test_it_grows_only_as_far_as_a_slow_source_needs(at_once):
    pool = Simulation(10_000, gap=lambda rng: 1 / at_once).run(100).run(200)
    assert pool.throughput >= 0.9 * at_once
    assert max(pool.sizes) <= 2 * at_once + 4


def test_it_grows_for_a_source_that_comes_in_bursts():
    gaps = iter(([0] * 99 + [30]) * 100)
    pool = Simulation(10_000, "equal", gap=lambda rng: next(gaps)).run(600)
    assert 50 <= pool.sizer.size <= 200


@pytest.mark.parametrize("capacity", [15, 60])
def test_long_calls_among_short_ones_neither_collapse_it_nor_swing_it(capacity):
    # A long call lasts for 17 round trips, so these need longer to settle.
    pools = [pool.run(300) for pool in settled(capacity, "mixed")[:3]]
    assert_near_the_knee(pools, 400, most=2.5)
    for pool in pools:
        assert capacity / 3 <= min(pool.sizes) <= max(pool.sizes) <= 3 * capacity


def test_calls_of_30_seconds_are_treated_as_any_others():
    quick, slow = (Simulation(20, unit=unit).run(300) for unit in (30 / 1024, 30))
    assert slow.sizes == quick.sizes


@pytest.mark.parametrize("limit", [1, 3, 50])
def test_it_never_passes_its_limit(limit):
    pool = Simulation(1000, sizer=Sizer(limit)).run(300)
    assert max(pool.sizes) == limit
    assert pool.mean_size > 0.8 * limit
    assert pool.sizer.reason in (sizing.AT_LIMIT, sizing.CHECKING)


def test_calls_that_take_no_time_at_all():
    sizer = Sizer()
    for tick in range(5000):
        sizer.filled(tick // 100)
        sizer.finished(tick // 100, tick // 100)
    assert (sizer.size, sizer.reason) == (sizing.FIRST_SIZE, sizing.SPARE)
