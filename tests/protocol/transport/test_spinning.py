"""How long, and how often, a client polls for an answer before it sleeps."""

from types import SimpleNamespace

import pytest

from protocol.transport import spinning


@pytest.fixture
def polls_in_wait(monkeypatch):
    """A function that makes one wait, whose answer takes so many polls of 0.3 ms, and counts the polls made."""
    polls, spinner = [], spinning.Spinner()
    monkeypatch.setattr(spinning, "time", SimpleNamespace(monotonic=lambda: 0.0003 * len(polls)))

    def wait(needed):
        polls.clear()
        spinner.spin(lambda: polls.append(None), lambda: len(polls) >= needed)
        return len(polls)

    return wait


def test_a_prompt_answer_is_always_polled_for(polls_in_wait):
    assert [polls_in_wait(needed) for needed in (2, 0, 3, 1)] == [2, 0, 3, 1]


def test_late_answers_are_polled_for_briefly_and_ever_more_rarely(polls_in_wait):
    polled = {wait: polls for wait in range(800) if (polls := polls_in_wait(100))}
    assert polled == dict.fromkeys([0, 2, 6, 14, 30, 62, 126, 254, 510, 766], 4)


def test_polling_returns_once_answers_are_prompt_again(polls_in_wait):
    for _ in range(800):
        polls_in_wait(100)
    assert [polls_in_wait(2) for _ in range(300)][255:] == [2] * 45
