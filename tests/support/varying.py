"""Tasks of one step or a few whose observations are sets, graphs and texts, or have parts for a critic alone."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from torch import nn

ROW = spaces.Box(-np.inf, np.inf, (2,), np.float32)
ITEM = spaces.Dict(mark=spaces.Discrete(2), noise=spaces.Box(-np.inf, np.inf, (1,), np.float32))
FORMS = ("stacked", "tuple", "dicts", "table", "graph")

# Settings with which each algorithm learns these tasks.
RUN = {"evaluation.episodes": 0, "actors.count": 1, "learner.device": "cpu", "learner.precision": "float32"}
RUN |= {"learner.learning_rate": {"start": 0.01, "end": 0}, "algorithm.hidden": [16]}
UNROLLS = {"algorithm.unroll_length": 8, "learner.batch_size": 32}
REPLAY = {"replay.min_size": 64, "learner.batch_size": 64, "algorithm.chunk_length": 4, "learner.publish_every": 5}
SIZES = {
    "ppo": UNROLLS | {"algorithm.minibatches": 2, "stop.updates": 12},
    "impala": UNROLLS | {"stop.updates": 40},
    "dqn": REPLAY | {"stop.updates": 120},
    "r2d2": REPLAY | {"algorithm.lstm": 4, "algorithm.burn_in": 1, "algorithm.n_step": 1, "stop.updates": 60},
    "sac": REPLAY | {"algorithm.critic_hidden": [16], "stop.updates": 200},
    "bc": {"actors.count": 0, "stop.updates": 60},
}


class OneStep(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.deal(self.np_random)
        return self.seen, {}

    def step(self, action):
        return self.seen, float(self.reward(action)), True, False, {}

    def reward(self, action):
        return action == self.best


class Pick(OneStep):
    """Picking the marked row pays. In a graph, the mark is on the node whose edge leads to it.

    With `wait`, the action 0 picks no row. `unit` and `offset` change what the rows show.
    """

    def __init__(self, form="stacked", slots=6, wait=False, unit=1.0, offset=0.0, least=2):
        self.form, self.slots, self.wait, self.unit, self.offset, self.least = (
            form,
            slots,
            int(wait),
            unit,
            offset,
            least,
        )
        rows = {
            "stacked": spaces.Sequence(ROW, stack=True),
            "tuple": spaces.Sequence(ROW),
            "dicts": spaces.Sequence(ITEM),
            "table": spaces.Box(-np.inf, np.inf, (slots, 2), np.float32),
            "graph": spaces.Graph(ROW, spaces.Discrete(2)),
        }[form]
        self.action_space = spaces.Discrete(slots + wait)
        self.observation_space = spaces.Dict(jobs=rows, action_mask=spaces.MultiBinary(slots + wait))

    def deal(self, random):
        count = random.integers(self.least, self.slots + 1)
        marked = random.integers(count)
        rows = np.stack([np.arange(count) == marked, random.uniform(1, 2, count)], 1)
        rows = np.float32(self.offset + self.unit * rows)
        places = random.permutation(self.slots)[:count] if self.form == "table" else np.arange(count)
        mask = np.zeros(self.slots + self.wait, np.int8)
        mask[: self.wait] = mask[self.wait + places] = 1
        self.best = self.wait + places[marked]
        if self.form == "table":
            jobs = np.zeros((self.slots, 2), np.float32)
            jobs[places] = rows
        elif self.form == "graph":
            following = random.permutation(count)
            self.best = self.wait + following[marked]
            jobs = spaces.GraphInstance(rows, np.ones(count, np.int64), np.stack([places, following], 1))
        elif self.form == "dicts":
            jobs = tuple({"mark": int(row[0]), "noise": row[1:]} for row in rows)
        else:
            jobs = rows if self.form == "stacked" else tuple(rows)
        return {"jobs": jobs, "action_mask": mask}


class Glance(Pick):
    """Shows the same rows, and has two actions that name none of them."""

    def __init__(self, form):
        super().__init__(form)
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Dict(jobs=self.observation_space["jobs"])

    def deal(self, random):
        jobs = super().deal(random)["jobs"]
        if self.form == "table":
            jobs[:, 0] = jobs[:, 1] > 0
        return {"jobs": jobs}

    def shuffled(self, order):
        """One observation of six rows, in this order."""
        rows = np.float32(np.random.default_rng(0).normal(size=(6, 2)))[order]
        links = np.argsort(order)[[[0, 1], [1, 2], [5, 1]]]
        return {"jobs": spaces.GraphInstance(rows, np.int64([0, 1, 1]), links) if self.form == "graph" else rows}


class Spot(OneStep):
    """The whole observation is a Sequence, and it pays to say whether one of its rows is marked."""

    observation_space = spaces.Sequence(ROW, stack=True)

    def __init__(self, continuous=False, most=5):
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)
        self.most = most

    def deal(self, random):
        rows = np.float32(random.uniform(0, 1, (random.integers(self.most + 1), 2)) * [0, 1])
        self.best = len(rows) > 0 and random.random() < 0.6
        if self.best:
            rows[random.integers(len(rows)), 0] = 1
        return rows

    def reward(self, action):
        return (np.ravel(action)[0] > 0) == self.best


class Mission(gymnasium.Space):
    def contains(self, value):
        return isinstance(value, str)


class Orders(OneStep):
    """Both texts have the same words, and only their order tells which action pays."""

    action_space = spaces.Discrete(2)
    TEXTS = ("put red on blue", "put blue on red")

    def __init__(self, own_space=False):
        text = Mission() if own_space else spaces.Text(40, charset="abcdefghijklmnopqrstuvwxyz ")
        self.observation_space = spaces.Dict(mission=text, gear=spaces.Discrete(2))

    def deal(self, random):
        self.best = random.integers(2)
        return {"mission": self.TEXTS[self.best], "gear": 0}


class Secret(OneStep):
    """The part `critic` tells which action pays, and adds 5 to the reward for one of them. `policy` is noise."""

    observation_space = spaces.Dict(policy=ROW, critic=ROW)

    def __init__(self, continuous=False):
        self.action_space = spaces.Box(-1, 1, (1,), np.float32) if continuous else spaces.Discrete(2)

    def deal(self, random):
        self.best = random.integers(2)
        return {"policy": np.float32(random.normal(size=2)), "critic": np.float32([self.best, 0])}

    def reward(self, action):
        return 5 * self.best + ((np.ravel(action)[0] > 0) == self.best)


class Scorer(nn.Module):
    """A user's own pointer network."""

    def __init__(self, shapes):
        super().__init__()
        assert shapes["observation/jobs/mask"] == shapes["observation/jobs"][:2]
        self.score = nn.Linear(shapes["observation/jobs"][-1], 1)
        nn.init.constant_(self.score.weight, 0.1)

    def forward(self, parts):
        rows, mask = parts["observation/jobs"][:, -1], parts["observation/jobs/mask"][:, -1]
        return (rows * mask[..., None]).sum(1), torch.where(mask, 10 * self.score(rows)[..., 0], -1.0)


class Relay(ParallelEnv):
    """Each agent sees a cue in the first of three steps, and all are paid for those that name theirs in the last.

    `leak` shows in the second agent's view and in `state()`, and changes nothing else. `rivals` pays the difference.
    """

    possible_agents = ("first", "second")
    seen, moves = spaces.Box(-np.inf, np.inf, (3,), np.float32), spaces.Discrete(2)

    def __init__(self, leak=0.0, has_state=True, rivals=False, cut_off=False):
        self.leak, self.has_state, self.rivals, self.cut_off = leak, has_state, rivals, cut_off
        self.random = np.random.default_rng(0)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return np.float32([*self.cues, self.time, self.leak])

    def views(self):
        shown = (2 * self.cues - 1) * (self.time == 0)
        return {"first": np.float32([shown[0], self.time, 0]), "second": np.float32([shown[1], self.time, self.leak])}

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.cues, self.time = list(self.possible_agents), self.random.integers(2, size=2), 0
        return self.views(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time += 1
        ended, agents = self.time == 3, self.agents
        right = ended * np.float64([actions[agent] for agent in agents] == self.cues)
        rewards = right - right[::-1] if self.rivals else [right.mean()] * 2
        info = {"is_success": right.all()} if ended else {}
        self.agents = [] if ended else agents
        flags = (dict.fromkeys(agents, value) for value in (ended and not self.cut_off, ended and self.cut_off, info))
        return self.views(), dict(zip(agents, rewards, strict=True)), *flags
