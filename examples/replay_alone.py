"""The replay server alone, inside a single-file DQN in the style of CleanRL. From this folder:

repertory serve replay_alone.toml --dir runs/replay &
python replay_alone.py runs/replay/connection.json
"""

import copy
import sys

import gymnasium
import numpy as np
import torch
from torch import nn

import repertory

STEPS, GAMMA, N = 6_000, 0.98, 4

torch.manual_seed(0)
torch.set_num_threads(1)
env, random = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
online = nn.Sequential(nn.Linear(4, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 2e-3, fused=True)
# For N-step returns, read the observations at offsets 0 and N, and the rewards from 0 to N.
windows = {"observation": repertory.Window([0, N]), "reward": repertory.Window(range(N + 1))}

with repertory.connect(sys.argv[1]) as replay:
    writer, returns = replay.writer("steps", length=20, after=N), [0.0]
    observation, _ = env.reset(seed=0)
    for step in range(STEPS):
        greedy = int(online(torch.from_numpy(observation)).argmax())
        action = int(random.integers(2)) if random.random() < max(0.05, 1 - step / 2000) else greedy
        following, reward, terminated, truncated, _ = env.step(action)
        writer.append({"observation": observation, "action": action, "reward": reward, "alive": 1.0})
        observation, returns[-1] = following, returns[-1] + reward
        if terminated or truncated:
            writer.end_episode({"observation": following, "alive": float(not terminated)})
            (observation, _), returns = env.reset(), [*returns, 0.0]

        if step >= 500 and step % 4 == 0:
            batch = replay.sample("steps", 128, windows=windows | {"alive": repertory.Window([N])})
            data = {name: torch.from_numpy(column) for name, column in batch.data.items()}
            # An offset past an episode's end reads its final row, which has no reward, and its mask is False.
            steps_taken = torch.from_numpy(batch.mask["reward"]).sum(1) - 1
            with torch.no_grad():
                later = GAMMA**steps_taken * data["alive"][:, 0] * target(data["observation"][:, 1]).amax(1)
                aim = data["reward"][:, :N] @ GAMMA ** torch.arange(N) + later
            error = online(data["observation"][:, 0]).gather(1, data["action"][:, None]).squeeze(1) - aim
            # Importance weights correct for prioritized sampling, with an exponent of 0.5.
            weight = torch.from_numpy(batch.probability.min() / batch.probability).sqrt()
            optimizer.zero_grad()
            (weight * error.square()).mean().backward()
            optimizer.step()
            replay.update("steps", batch.ids, priority=error.detach().abs().numpy())
        if step % 100 == 0:
            target.load_state_dict(online.state_dict())

print(f"Mean return of the last ten episodes: {np.mean(returns[-11:-1]):.0f}")
