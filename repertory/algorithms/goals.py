"""The setting by which SAC and DQN ask for hindsight relabelling, which actors/environments/hindsight.py does."""

from typing import Annotated, Literal

from msgspec import Meta

from protocol.errors import InputError
from protocol.interfaces.choices import Choice
from protocol.interfaces.task import Task

GOALS_PER_STEP = 4
Hindsight = Annotated[
    Annotated[int, Meta(ge=0, le=64)] | Literal["auto"],
    Meta(
        description="Further goals under which each step is stored, from those that its episode achieved later (HER). "
        "`auto` is 4 if the environment has goals, and otherwise 0."
    ),
]


def hindsight_goals(setting: int | Literal["auto"], task: Task) -> int:
    """`Algorithm.hindsight`, from a setting of the type `Hindsight`."""
    if setting == "auto":
        return GOALS_PER_STEP if task.has_goals else 0
    if setting and not task.has_goals:
        raise InputError(
            f"algorithm.hindsight needs single copies of an environment whose observation has `achieved_goal` and "
            f"`desired_goal` of one shape, and which has `compute_reward` and no RewardWrapper. {task.name!r} is none"
        )
    return setting


def hindsight_choices(goals: int) -> list[Choice]:
    """Returns of one step, since the later actions of a longer one were taken for another goal.

    And a short horizon: under a long one, a step's cost is lost beside the value of never arriving.
    """
    values = {"algorithm.hindsight": goals, "algorithm.n_step": 1, "algorithm.gamma": 0.95}
    return [Choice(values, "The environment has goals, which hindsight can relabel")] if goals else []
