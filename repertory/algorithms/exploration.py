"""How PPO and SAC explore with continuous actions: by noise that is held for several steps, or by short episodes."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.choices import Choice, Trials
from protocol.settings import NOMINAL_STEPS, SHORT_EPISODE_STEPS, Schedule

HELD_STEPS = 16
LEAST_GAIN = 3.0  # of held actions' best reward over that of fresh ones, in ranges of the latter's rewards
SHORT_SHARE = 0.2  # of a budget of steps, or of the algorithm's own if that is smaller
HeldNoise = Annotated[
    Annotated[int, Meta(ge=1, le=10_000)] | Literal["auto"],
    Meta(
        description="Mean number of steps for which the noise of continuous actions stays the same, at first. It falls "
        "to 1 by half of the budget. `auto` is 16 if random play then finds far larger rewards, and otherwise 1."
    ),
]


def held_noise_steps(setting: int | Literal["auto"]) -> Schedule | None:
    """`TensorPolicy.held_steps`, from a setting of the type `HeldNoise`."""
    return None if setting in ("auto", 1) else Schedule(start=float(setting), end=1, over=0.5)


def exploration_choices(algorithm: Algorithm[Any], held_noise: int | Literal["auto"], trials: Trials) -> list[Choice]:
    """Held noise is for a reward that is far away, which short episodes would put out of reach."""
    held = _held_noise_choices(trials) if held_noise == "auto" else []
    return held if held or held_noise_steps(held_noise) else _short_episode_choices(algorithm, trials)


def _short_episode_choices(algorithm: Algorithm[Any], trials: Trials) -> list[Choice]:
    """Where only time ends an episode, a robot that has fallen stays down, and would mostly learn to crawl."""
    if not trials.is_continuing():
        return []
    usual = algorithm.defaults.get("stop.steps") or NOMINAL_STEPS
    steps = round(SHORT_SHARE * min(algorithm.run.stop.steps or usual, usual))
    reason = f"Only time ends an episode of random play. Early ones can be cut at {SHORT_EPISODE_STEPS} steps, unscored"
    return [Choice({"actors.short_episodes": steps}, reason)]


def _held_noise_choices(trials: Trials) -> list[Choice]:
    if (fresh := trials.rewards(1)) is None or (held := trials.rewards(HELD_STEPS)) is None:
        return []
    if held.max() - fresh.max() <= LEAST_GAIN * (fresh.max() - fresh.min()):
        return []
    reason = f"In random play, held actions find a reward of {held.max():.3g}, and fresh ones at most {fresh.max():.2g}"
    return [Choice({"algorithm.held_noise": HELD_STEPS}, reason)]
