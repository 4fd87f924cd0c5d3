"""Groups an environment's agents into policies, and describes what each policy plays as a `Task`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from fnmatch import fnmatchcase

import numpy as np
from msgspec.structs import replace

from actors.environments.contract import refusing_breaches
from actors.environments.ids import Kind, kind_of
from actors.environments.multi_agent.agent_ids import widened
from actors.environments.multi_agent.making import make_env
from actors.environments.multi_agent.seats import Seats
from actors.environments.multi_agent.state import declared_state, state_of_observations
from actors.environments.side_by_side.watch import Watch
from actors.environments.spaces.actions import Actions
from actors.environments.spaces.arrays import MASK_KEY
from actors.environments.spaces.comparison import change_of_spaces, difference
from actors.environments.spaces.observations import Observations
from actors.environments.spaces.records import from_record, to_record
from actors.environments.spaces.set_trial import check_keys
from actors.environments.trial import TRIAL_RESETS, TRIAL_STEPS, recorded_task
from protocol.errors import InputError
from protocol.finite import NotFiniteError
from protocol.formats.spaces import MaskSource, Reading, Space, Spaces
from protocol.interfaces.task import Task
from protocol.settings import EnvSettings

SHARED = "shared"  # the name of the one policy of agents that all have the same spaces
MAX_POLICIES = 32  # each adds its own columns to the replay table's messages
SpacePair = tuple[Space, Space]  # of observations and of actions


def describe_policies(settings: EnvSettings, reading: Reading) -> dict[str, Task]:
    """Try the environment, and return each policy's task."""
    if settings.history != 1:
        raise InputError("env.history must be 1 with several agents. Stack frames with one of env.wrappers instead")
    if kind_of(settings.name) is Kind.OPENSPIEL:  # whose observations already end with the seat
        reading = replace(reading, agent_ids=False)
    with refusing_breaches(settings.name), closing(make_env(settings)) as env:
        spaces = {}
        for seat, agent in enumerate(env.agents):
            observation_space, action_space = env.spaces(seat)
            spaces[agent] = to_record(observation_space), to_record(action_space)
        state = declared_state(env) if reading.sees_state else None
    check_keys(settings, (from_record(observation) for observation, _ in spaces.values()))
    groups = _named_groups(settings.policies, spaces) if settings.policies else _groups_of_equal_spaces(spaces)
    if len(groups) > MAX_POLICIES:
        raise InputError(f"environment {settings.name!r} would have {len(groups)} policies, of at most {MAX_POLICIES}")
    records = {name: _record(settings, reading, agents, *spaces[agents[0]]) for name, agents in groups.items()}
    watch = Watch(settings)
    for name, found in _random_play(settings, policy_tasks(settings, records), watch).items():
        records[name] = _record(settings, found, groups[name], *spaces[groups[name][0]])
    if reading.sees_state:
        by_agent = {agent: record for record in records.values() for agent in record.agents}
        state = state or state_of_observations([by_agent[agent] for agent in spaces])
    return policy_tasks(settings, {name: replace(watch.noted_in(one), state=state) for name, one in records.items()})


def policy_tasks(settings: EnvSettings, records: Mapping[str, Spaces], check: bool = False) -> dict[str, Task]:
    """The tasks that `describe_policies` gave when it found these spaces. Only `check` starts the environment."""
    tasks = {name: widened(recorded_task(settings, record)) for name, record in records.items()}
    if check:
        _check_unchanged(settings, records)
    return tasks


def _check_unchanged(settings: EnvSettings, records: Mapping[str, Spaces]) -> None:
    """Refuse an environment that the policies which learned in these spaces would misread."""
    reading = next(iter(records.values())).reading
    has_sets = any(record.reading.sets for record in records.values())
    tried = describe_policies(settings, replace(reading, masks="unknown", sets=None if has_sets else ()))
    refusal = f"environment {settings.name!r} has other agents or spaces than the run began with"
    if {name: task.agents for name, task in tried.items()} != {name: one.agents for name, one in records.items()}:
        raise InputError(refusal)
    for name, task in tried.items():
        assert task.spaces
        observation, action = from_record(task.spaces.observation), from_record(task.spaces.action)
        if problem := change_of_spaces(settings, observation, action, records[name]):
            raise InputError(f"{refusal}: {problem}")
        states = [from_record(one.state.space) for one in (task.spaces, records[name]) if one.state]
        if states and (problem := difference("state", states[0], states[-1], bounds=False)):
            raise InputError(f"{refusal}: {problem}")


def _record(settings: EnvSettings, reading: Reading, agents: list[str], observation: Space, action: Space) -> Spaces:
    """A policy's spaces. Discrete actions are taken to have masks, unless `reading` says that they have none."""
    masks: MaskSource = "observation" if MASK_KEY in observation.keys else "info"
    if reading.masks == "none" or not Actions(from_record(action), settings.name, reading).mask_size:
        masks = "none"
    parts = Observations(from_record(observation), settings, reading).parts
    sizes = {name: part.frame.nbytes for name, part in parts.items()}
    return Spaces(observation, action, replace(reading, masks=masks), False, sizes, tuple(agents))


def _random_play(settings: EnvSettings, tasks: Mapping[str, Task], watch: Watch) -> dict[str, Reading]:
    """Play randomly, which also tests the environment, and settle each policy's masks and sets."""
    random = np.random.default_rng(0)
    acted: set[str] = set()
    try:
        with closing(Seats(settings, tasks, 1)) as seats:
            with watch.reset():
                seats.reset(np.random.SeedSequence(0))
            for _ in range(TRIAL_STEPS):
                acted.update(seats.views)
                seats.choose_randomly(random)
                with watch.step():
                    seats.step()
            has_sets = any(policy.set_trial for policy in seats.policies.values())
            for seed in range(1, 1 + max(has_sets * TRIAL_RESETS, watch.needs_second_reset)):
                with watch.reset():
                    seats.reset(np.random.SeedSequence(seed))
    except NotFiniteError as error:
        raise InputError(str(error)) from None
    readings = {name: task.spaces.reading for name, task in tasks.items() if task.spaces}
    for name, policy in seats.policies.items():
        if name in acted and not (policy.saw_mask or settings.masked):
            readings[name] = replace(readings[name], masks="none")
        if policy.set_trial is not None:
            readings[name] = replace(readings[name], sets=policy.set_trial.readings())
    return readings


def _groups_of_equal_spaces(spaces: Mapping[str, SpacePair]) -> dict[str, list[str]]:
    """One policy for each pair of spaces, named after its first agent: `adversary` for `adversary_0`."""
    by_spaces: dict[SpacePair, list[str]] = {}
    for agent, pair in spaces.items():
        by_spaces.setdefault(pair, []).append(agent)
    if len(by_spaces) == 1:
        return {SHARED: list(spaces)}
    names = [re.sub(r"\W", "_", agents[0], flags=re.ASCII)[:32].rstrip("0123456789_") for agents in by_spaces.values()]
    if len(set(names)) < len(names) or not all(names):
        names = [f"policy_{index}" for index in range(len(names))]
    return dict(zip(names, by_spaces.values(), strict=True))


def _named_groups(
    policies: Mapping[str, str | int | Sequence[str | int]], spaces: Mapping[str, SpacePair]
) -> dict[str, list[str]]:
    """The agents that each entry of `env.policies` matches. Every agent must be in exactly one."""
    groups = {}
    for name, given in policies.items():
        if not re.fullmatch(r"[\w-]{1,32}", name, re.ASCII):
            raise InputError(f"env.policies: the name {name!r} must be up to 32 letters, digits, '_' or '-'")
        matched = set()
        for pattern in map(str, [given] if isinstance(given, str | int) else given):
            found = [agent for agent in spaces if agent == pattern or fnmatchcase(agent, pattern)]
            if not found:
                raise InputError(f"env.policies.{name}: {pattern!r} matches none of the agents: {', '.join(spaces)}")
            matched.update(found)
        groups[name] = [agent for agent in spaces if agent in matched]
        if unlike := [agent for agent in groups[name] if spaces[agent] != spaces[groups[name][0]]]:
            raise InputError(f"env.policies.{name}: {groups[name][0]} and {unlike[0]} have different spaces")
    for agent in spaces:
        owners = [name for name, agents in groups.items() if agent in agents]
        if len(owners) != 1:
            raise InputError(
                f"env.policies must give {agent} one policy, and gives it {' and '.join(owners) or 'none'}"
            )
    return groups
