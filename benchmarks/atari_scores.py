"""What `dqn-atari` scores on Pong in 20 minutes and on Breakout in 60, with a video of each.

Flags that are not listed here go to `repertory train`.
"""

import argparse
import subprocess
from pathlib import Path
from statistics import fmean

import ale_py
import gymnasium
from commands import REPERTORY, cost_line, train

import repertory

GAMES = {"Pong": (20, 19), "Breakout": (60, 40)}  # minutes, and the score to reach


def plain_score(run: Path, env_id: str, seed: int, max_steps: int) -> float:
    """The return of the loaded agent in one episode of the game as `gymnasium.make` gives it."""
    agent = repertory.load(run)
    with gymnasium.make(env_id, max_episode_steps=max_steps) as env:
        screen, _ = env.reset(seed=seed)
        score, ended = 0.0, False
        while not ended:
            screen, reward, terminated, truncated, _ = env.step(agent.act(screen))
            score += reward
            ended = terminated or truncated
    return score


parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("out", type=Path, help="a folder for the runs and the videos")
parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
parser.add_argument("--minutes", type=float, help="of each run, in place of its game's")
parser.add_argument("--episodes", type=int, default=100)
parser.add_argument("--plain-episodes", type=int, default=3, help="played through `repertory.load`")
parser.add_argument("--max-steps", type=int, default=27_000, help="of an episode that is scored")
arguments, flags = parser.parse_known_args()
gymnasium.register_envs(ale_py)

for game in arguments.games:
    minutes, aim = GAMES[game]
    run, env_id = arguments.out / game, f"ALE/{game}-v5"
    limits = [f"--minutes={arguments.minutes or minutes}", f"--set=evaluation.max_steps={arguments.max_steps}"]
    seconds = train("dqn-atari", run, "--env", env_id, *limits, *flags)
    result = repertory.evaluate(run, episodes=arguments.episodes)
    print(
        f"{game}: {result['mean_return']:.1f} ± {result['std_return']:.1f} over {result['episodes']} episodes, "
        f"{result['cut_off']} of them cut off (aim {aim}), {cost_line(run, seconds)}",
        flush=True,
    )
    scores = [plain_score(run, env_id, seed, arguments.max_steps) for seed in range(arguments.plain_episodes)]
    print(f"{game} through `load`: {fmean(scores):.1f}, from {scores}", flush=True)
    subprocess.check_call([*REPERTORY, "eval", run, "--episodes=1", "--video", arguments.out / f"{game}.gif"])
