from collections import Counter

import pytest

from learner.threads import Load, choices


def usual_threads(chooser, speeds, threads=None, waiting=0.0, busy_cores=0.0, compiling=False):
    """The number that it uses most often on a machine of 8 cores, where `speeds` has each number's updates/s."""
    threads = threads or next(chooser)
    used = Counter()
    for _ in range(300):
        threads = chooser.send(Load(speeds[threads], waiting, max(0, 8 - threads - busy_cores), compiling))
        used[threads] += 1
    (usual, times), *_ = used.most_common()
    assert times > 200
    return usual


SCALING = {1: 10, 2: 18, 4: 30, 8: 45}


@pytest.mark.parametrize(
    ("speeds", "conditions", "best"),
    [
        (SCALING, {}, 8),
        ({1: 10, 2: 15, 4: 15.5, 8: 12}, {}, 2),
        (SCALING, {"waiting": 0.5}, 1),
        (SCALING, {"busy_cores": 7}, 1),
        (SCALING, {"compiling": True}, 1),
    ],
)
def test_threads_are_added_while_they_pay_the_learner_is_busy_and_cores_are_idle(speeds, conditions, best):
    assert usual_threads(choices(8), speeds, **conditions) == best


def test_threads_are_given_back_once_others_need_the_cores():
    chooser = choices(8)
    assert usual_threads(chooser, SCALING) == 8
    assert usual_threads(chooser, {1: 10, 2: 18, 4: 12, 8: 5}, threads=8, busy_cores=6) == 2
