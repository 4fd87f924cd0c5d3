"""Small PettingZoo environments whose right rewards and best policies are known."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec

NUMBER = Box(0, 100, (1,))


def number(value):
    return np.array([value], np.float32)


class Script(AECEnv):
    """Turn-based, with the movers and the rewards of TURNS whatever is played. An observation counts the moves."""

    TURNS = (  # the mover, and what the move pays to a, b and c
        ("a", (1, 2, 4)),
        ("b", (8, 16, 32)),
        ("b", (64, 128, 0)),
        ("c", (256, 0, 512)),
        ("a", (1024, 2048, 4096)),
    )
    possible_agents = ("a", "b", "c")

    def __init__(self, truncates=False):
        self.truncates = truncates

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return number(self.moves)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.moves, self.agent_selection = 0, "a"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.moves == len(self.TURNS):
            self._was_dead_step(action)
            return
        self._cumulative_rewards[self.agent_selection] = 0
        self.rewards = dict(zip(self.agents, self.TURNS[self.moves][1], strict=True))
        self._accumulate_rewards()
        self.moves += 1
        if self.moves < len(self.TURNS):
            self.agent_selection = self.TURNS[self.moves][0]
        else:
            (self.truncations if self.truncates else self.terminations).update(dict.fromkeys(self.agents, True))


class Shifts(ParallelEnv):
    """`early` acts in steps 0 and 1, and `late` in 1, 2 and 3. Step t pays 10 ** t to each that acts in it."""

    possible_agents = ("early", "late")
    PRESENT = (["early"], ["early", "late"], ["late"], ["late"], [])

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.PRESENT[0]
        return {"early": number(0)}, {"early": {}}

    def step(self, actions):
        assert sorted(actions) == self.agents
        rewards = dict.fromkeys(self.agents, 10**self.time)
        self.time += 1
        self.agents = self.PRESENT[self.time]
        seen = {*actions, *self.agents}
        done = {agent: agent not in self.agents for agent in seen}
        return dict.fromkeys(seen, number(self.time)), rewards, done, dict.fromkeys(seen, False), {}


class Orders(ParallelEnv):
    """One step. `echo` is paid for naming the cue, and `contrary` for the other action. The third action is illegal."""

    possible_agents = ("echo", "contrary")

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random = np.random.default_rng(seed)
        self.agents, self.cue = list(self.possible_agents), int(self.random.integers(2))
        infos = {agent: {"action_mask": np.array([1, 1, 0], np.int8)} for agent in self.agents}
        return dict.fromkeys(self.agents, self.cue), infos

    def step(self, actions):
        assert 2 not in actions.values()
        rewards = {"echo": float(actions["echo"] == self.cue), "contrary": float(actions["contrary"] != self.cue)}
        self.agents = []
        return dict.fromkeys(actions, 0), rewards, dict.fromkeys(actions, True), dict.fromkeys(actions, False), {}


class Errand(ParallelEnv):
    """`runner` earns 1 and leaves in step 0, and is paid 10 in step 8 and 100 in the last, 11. `home` always acts.

    It may be truncated rather than terminated, and may come `back` to act in step 10. An observation is twice
    the time, or 5 at the truncation.
    """

    metadata = {}  # noqa: RUF012
    render_mode = None
    possible_agents = ("runner", "home")

    def __init__(self, truncates=False, back=False):
        self.truncates, self.back = truncates, back

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, number(0)), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards = {"runner": {0: 1, 8: 10, 11: 100}.get(self.time, 0), "home": 0}
        self.time += 1
        self.agents = ["runner", "home"] if self.back and self.time == 10 else ["home"] * (self.time < 12)
        seen = sorted({*actions, *self.agents})
        cut = {agent: self.truncates and agent == "runner" and self.time == 1 for agent in seen}
        done = {agent: agent not in self.agents and not cut[agent] for agent in seen}
        infos = {agent: {} for agent in seen}
        if self.time == 1:
            infos["runner"] = {"is_success": True, "statistics": {"parcels": 4, "mean_return": -1}}
        if self.time == 12:
            infos["home"] = {"is_success": False, "statistics": {"note": "text"}}
        return {agent: number(5 if cut[agent] else 2 * self.time) for agent in seen}, rewards, done, cut, infos


def errand_in_turns(**kwargs):
    return parallel_to_aec(Errand(**kwargs))


class Roles(ParallelEnv):
    """One step. Three agents see the same, and each earns 1 for the action that is its own index."""

    possible_agents = ("zero", "one", "two")
    VIEWS = {  # noqa: RUF012
        "vector": (NUMBER, number(7)),
        "image": (Box(0, 255, (4, 4, 3), np.uint8), np.full((4, 4, 3), 9, np.uint8)),
        "masked": (
            Dict({"cue": Discrete(2), "action_mask": MultiBinary(4)}),
            {"cue": 1, "action_mask": np.array([1, 1, 1, 0], np.int8)},
        ),
    }

    def __init__(self, view="vector"):
        self.space, self.seen = self.VIEWS[view]

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return Discrete(4)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, self.seen), {}

    def step(self, actions):
        rewards = {agent: float(actions[agent] == index) for index, agent in enumerate(self.agents)}
        self.agents = []
        return dict.fromkeys(actions, self.seen), rewards, dict.fromkeys(actions, True), {}, {}


class Fragile(Shifts):
    """A copy raises in step 2 of its second game, or with `in_reset` as that game begins."""

    def __init__(self, in_reset=False, games=0):
        self.games, self.in_reset = games, in_reset

    def reset(self, seed=None, options=None):
        self.games += 1
        if self.in_reset and self.games == 2:
            raise RuntimeError("no new game")
        return super().reset(seed, options)

    def step(self, actions):
        if self.games == 2 and self.time == 2:
            raise RuntimeError("it blew up")
        return super().step(actions)


class Numbered(ParallelEnv):
    """One step of two agents whose ids are integers. Agent n has n + 2 actions."""

    possible_agents = (0, 1)

    def observation_space(self, agent):
        return NUMBER

    def action_space(self, agent):
        return Discrete(agent + 2)

    def reset(self, seed=None, options=None):
        self.agents = [0, 1]
        return dict.fromkeys(self.agents, number(0)), {}

    def step(self, actions):
        self.agents = []
        return {}, {0: 1, 1: 1}, {0: True, 1: True}, {}, {}
