"""The setting by which PPO and SAC hold their noise for several steps, which `Acting` does."""

from typing import Annotated, Literal

from msgspec import Meta

from protocol.interfaces.choices import Choice, Trials
from protocol.settings import Schedule

HELD_STEPS = 16
LEAST_GAIN = 3.0  # of held actions' best reward over that of fresh ones, in ranges of the latter's rewards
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


def held_noise_choices(setting: int | Literal["auto"], trials: Trials) -> list[Choice]:
    if setting != "auto" or (fresh := trials.rewards(1)) is None or (held := trials.rewards(HELD_STEPS)) is None:
        return []
    if held.max() - fresh.max() <= LEAST_GAIN * (fresh.max() - fresh.min()):
        return []
    reason = f"In random play, held actions find a reward of {held.max():.3g}, and fresh ones at most {fresh.max():.2g}"
    return [Choice({"algorithm.held_noise": HELD_STEPS}, reason)]
