"""The timing loop, on a clock that the tests move."""

import collections
import itertools

import pytest

from nas_surrogate.latency import timing
from nas_surrogate.latency.settings import CPU, TimingSettings
from nas_surrogate.latency.timing import pace

ONE_THREAD = TimingSettings(provider=CPU, threads=1)


class Machine:
    """Stands in for the ``time`` module. ``slowdown`` and ``wait`` are functions of the time."""

    def __init__(self):
        self.wall = self.cpu = 0.0
        self.slowdown = self.wait = lambda now: 1.0
        self.order = []

    def perf_counter(self):
        self.work(1e-4)  # So that the loop that samples the pace takes time too.
        return self.wall

    def thread_time(self):
        return self.cpu

    def work(self, seconds):
        seconds *= self.slowdown(self.wall)
        self.cpu += seconds
        self.wall += seconds * self.wait(self.wall)

    def model(self, ms):
        def run():
            is_first = ms not in self.order
            self.order.append(ms)
            self.work((50 * ms if is_first else ms) / 1e3 - 1e-4)

        return run


@pytest.fixture
def _impatient_timing():
    """Replaces the suite's own: on this clock, waiting costs nothing."""


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(timing, "time", machine)
    monkeypatch.setattr(pace, "_history", collections.deque(maxlen=3000))
    monkeypatch.setattr(pace, "_last_recorded", -1.0)
    monkeypatch.setattr(timing, "_LOOP", range(1))
    return machine


def test_models_are_warmed_up_and_take_turns(machine):
    results = timing.time_interleaved([machine.model(2), machine.model(30)], ONE_THREAD)
    assert [result.ms for result in results] == pytest.approx([2, 30])
    assert max(results[1].rounds_ms) == pytest.approx(30)
    assert len(list(itertools.groupby(machine.order))) > 20
    assert not any(result.busy for result in results)


def test_a_slow_model_gets_few_runs(machine):
    [result] = timing.time_interleaved([machine.model(900)], ONE_THREAD)
    assert (result.ms, len(result.rounds_ms)) == (pytest.approx(900), 3)


def test_a_shared_core_is_busy_and_the_cpu_time_is_used(machine):
    machine.wait = lambda now: 3.0
    [result] = timing.time_interleaved([machine.model(10)], ONE_THREAD)
    assert result.busy and "busy" in str(result)
    assert result.ms == pytest.approx(10, rel=0.03)


def test_waiting_for_an_accelerator_is_not_load(machine):
    machine.wait = lambda now: 3.0
    settings = TimingSettings(provider="CUDAExecutionProvider", threads=1)
    [result] = timing.time_interleaved([machine.model(10)], settings)
    assert (result.busy, result.ms) == (False, pytest.approx(30))


def test_a_slow_spell_is_waited_out(machine):
    pace.sample()
    machine.slowdown = lambda now: 2.0 if now < 4 else 1.0
    [result] = timing.time_interleaved([machine.model(10)], ONE_THREAD)
    assert (result.busy, result.ms) == (False, pytest.approx(10))


def test_a_lasting_slowdown_is_reported_and_then_becomes_the_norm(machine):
    for _ in range(2000):
        pace.sample()
    machine.slowdown = lambda now: 2.0
    busy = [timing.time_interleaved([machine.model(10)], ONE_THREAD)[0].busy for _ in range(6)]
    assert busy[0] and not busy[-1]


def test_a_first_measurement_in_a_slow_spell_is_doubted_afterwards(machine):
    machine.slowdown = lambda now: 2.0
    [result] = timing.time_interleaved([machine.model(10)], ONE_THREAD)
    assert not timing.is_doubtful(result)
    machine.slowdown = lambda now: 1.0
    [later] = timing.time_interleaved([machine.model(10)], ONE_THREAD)
    assert timing.is_doubtful(result) and not timing.is_doubtful(later)


@pytest.mark.parametrize(("factor", "expected"), [(0.9, 1), (1.01, 1), (1.1, 1.1), (1.3, 1)])
def test_only_a_modest_slowdown_is_put_down_to_the_clock(machine, factor, expected):
    for _ in range(200):
        pace.sample()
    machine.slowdown = lambda now: factor
    assert pace.slowdown(pace.sample()) == pytest.approx(expected)
