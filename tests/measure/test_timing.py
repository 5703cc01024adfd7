import math
from functools import partial

import pytest
import torch

from mmdet_asap.measure import timing

CPU = torch.device('cpu')


@pytest.fixture
def work(monkeypatch):
    """A call that takes a given time on a made-up clock, and logs itself."""
    log = []

    def work(name, seconds):
        log.append((name, seconds))
        return name

    monkeypatch.setattr(timing, 'clock', lambda device: sum(seconds for _, seconds in log))
    work.log = log
    return work


def test_rivals_take_turns_and_cycle_over_their_inputs(work):
    rivals = {r: [partial(work, f'{r}{i}', 0.02 * (i + 1)) for i in range(2)] for r in 'ab'}
    timings = timing.race(rivals, 2, CPU)
    log = ''.join(name for name, _ in work.log)
    assert {log[:8], log[8:16], log[16:]} <= {'a0a1b0b1', 'b0b1a0a1'}
    assert timings['b'] == (pytest.approx(30), pytest.approx(0), ['b0', 'b1'])


def test_the_rival_after_a_slow_one_does_not_pay_for_its_cold_caches(work):
    def quick(name):
        return work(name, 0.002 if work.log[-1][0] == 'stock' else 0.001)

    rivals = {'stock': [partial(work, 'stock', 0.1)], **{n: [partial(quick, n)] for n in 'abcdefg'}}
    timings = timing.race(rivals, 101, CPU, brief=True)
    assert [timings[name].ms for name in 'abcdefg'] == pytest.approx([1] * 7)


def test_the_first_pass_does_not_count(work):
    seconds = iter([1, 0.1, 0.4, 0.2])
    (result,) = timing.race({'a': [lambda: work('a', next(seconds))]}, 3, CPU).values()
    assert result[:2] == pytest.approx((200, 150))


def test_a_very_slow_rival_runs_once_and_claims_no_spread(work):
    timings = timing.race({n: [partial(work, n, s)] for n, s in (('a', 60), ('b', 0.1))}, 3, CPU)
    assert [name for name, _ in work.log] == ['a', 'b', 'b', 'b', 'b']
    assert timings['a'][:2] == (60_000, None)


def test_the_margin_is_students():
    assert timing.margin([1, 2, 3]) == pytest.approx(4.303 / math.sqrt(3), abs=1e-3)
    assert timing.margin([1]) == math.inf


def test_a_speed_ups_margin_leaves_out_the_sizes_of_the_images():
    assert timing.speed_up([100, 300], [50, 150]) == (2, 0)
    assert timing.speed_up([99, 200, 301], [50, 100, 150]) == pytest.approx((2, 0.0248), abs=1e-4)


def test_the_clock_waits_for_a_gpu(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.cuda, 'synchronize', waited.append)
    timing.clock(CPU), timing.clock(torch.device('cuda:1'))
    assert waited == [torch.device('cuda:1')]
