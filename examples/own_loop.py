"""A simulator that runs its own loop. It needs no torch, and any number of them may play at once.

repertory train own_loop.toml --out runs/loop --detach
python own_loop.py runs/loop/connection.json
"""

import sys
from contextlib import suppress

import gymnasium

import repertory

simulator = gymnasium.make("CartPole-v1")  # it stands in for yours
with suppress(TimeoutError), repertory.connect(sys.argv[1]) as client:  # a run that has ended no longer answers
    while True:
        with client.episode() as episode:
            action = episode.start(simulator.reset()[0])
            while True:
                observation, reward, terminated, truncated, _ = simulator.step(action)
                if terminated or truncated:
                    break
                action = episode.step(observation, reward)
            episode.end(observation, reward, terminated=terminated)
