"""One tiny task in every form that an algorithm needs: a cue is shown, and the action that matches it pays."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv

import repertory


def action_space(continuous):
    return spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)


def choice(action):
    return int(np.ravel(action)[0] > 0)


class Cue(gymnasium.Env):
    """`readings` are the two cues. Any further one is a blank, at which nothing pays. `final` ends each episode."""

    def __init__(self, continuous=False, readings=(0.0, 1.0), dtype="float32", pay=1.0, final=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.dtype(dtype).type)
        self.action_space = action_space(continuous)
        self.readings = np.array(readings, dtype)[:, None]
        self.pay = pay
        self.final = self.readings[0] if final is None else np.array([final], dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(len(self.readings)))
        return self.readings[self.cue], {}

    def reward(self, action):
        return self.pay * (choice(action) == self.cue)

    def step(self, action):
        return self.final, self.reward(action), True, False, {}


class Gamble(Cue):
    """Action 0 pays nothing. Action 1 pays 1, but every 100th use costs 300. `pay` -1 makes that a lottery."""

    uses = 0  # of all copies, so that the share of accidents is exact

    def reward(self, action):
        stake = (np.ravel(action)[0] + 1) / 2 if np.ndim(action) else action  # a continuous action stakes a share
        Gamble.uses += stake > 0
        return self.pay * stake * (-300 if Gamble.uses % 100 == 10 else 1)


class Lamps(Cue):
    """The cue is a Dict, whose keys are listed in `order`."""

    def __init__(self, continuous=False, order=("east", "west")):
        super().__init__(continuous)
        self.observation_space = spaces.Dict([(key, self.observation_space) for key in order])

    def reset(self, *, seed=None, options=None):
        reading, info = super().reset(seed=seed)
        self.final = {"east": reading, "west": 1 - reading}
        return self.final, info


class Pair(ParallelEnv):
    """Two agents, each with a task of its own. The second acts only in every other game, so its unrolls are padded."""

    possible_agents = ("first", "second")

    def __init__(self, task="Cue", **kwargs):
        self.tasks = {agent: globals()[task](**kwargs) for agent in self.possible_agents}
        self.games = 0

    def observation_space(self, agent):
        return self.tasks[agent].observation_space

    def action_space(self, agent):
        return self.tasks[agent].action_space

    def reset(self, seed=None, options=None):
        self.games += 1
        self.agents = list(self.possible_agents[: 1 + self.games % 2])
        seen = {agent: self.tasks[agent].reset(seed=seed)[0] for agent in self.agents}
        return seen, {agent: {} for agent in self.agents}

    def step(self, actions):
        results = {agent: self.tasks[agent].step(action) for agent, action in actions.items()}
        self.agents = []
        return tuple({agent: result[part] for agent, result in results.items()} for part in range(5))


class Counter(gymnasium.Env):
    """Shows its step, pays its choice, and is cut off after three steps. Nothing in it is random."""

    observation_space = spaces.Box(0, 3, (1,), np.float32)

    def __init__(self, continuous=False):
        self.action_space = action_space(continuous)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0]), {}

    def step(self, action):
        self.steps += 1
        return np.float32([self.steps]), float(choice(action)), False, self.steps == 3, {}


class Counters(VectorEnv):
    """The native vector form of `Counter`. With `same_step` it resets in the step that ends an episode."""

    single_observation_space = Counter.observation_space

    def __init__(self, num_envs, continuous=False, same_step=False):
        self.num_envs, self.same_step = num_envs, same_step
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP if same_step else AutoresetMode.NEXT_STEP}
        self.single_action_space = action_space(continuous)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros((self.num_envs, 1), np.float32), {}

    def step(self, actions):
        self.steps = (self.steps + 1) % 4
        seen = np.full((self.num_envs, 1), self.steps, np.float32)
        rewards = np.array([float(choice(action) and self.steps > 0) for action in actions])
        cut_off, info = np.full(self.num_envs, self.steps == 3), {}
        if self.same_step and self.steps == 3:
            info = {"final_obs": seen, "_final_obs": cut_off}
            seen, _ = self.reset()
        return seen, rewards, np.zeros(self.num_envs, bool), cut_off, info


gymnasium.register("NextStep-v0", Counter, vector_entry_point=Counters)
gymnasium.register(
    "SameStep-v0", Counter, vector_entry_point=lambda num_envs, **kwargs: Counters(num_envs, **kwargs, same_step=True)
)


class Stakes(repertory.GameState):
    """A board game of one move, which wins or loses 50."""

    actions, players, max_return = 2, 1, 50
    move = None

    def current_player(self):
        return 0

    def legal_actions(self):
        return [0, 1]

    def apply_action(self, action):
        self.move = action

    def is_terminal(self):
        return self.move is not None

    def returns(self):
        return [0 if self.move is None else 100 * self.move - 50]

    def observation(self):
        return [self.move is None]
