"""The role that scores the untrained, each newer and the final weights, and keeps `best`."""

import time
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
import torch

from actors.evaluation.ladder import Ladder
from actors.evaluation.scorers import AllTasks, MeanReturn, Scorer
from actors.evaluation.video import record, write_video
from actors.weights import WeightsClient
from protocol.algorithm import Algorithm
from protocol.devices import prepare_process
from protocol.experiment import Experiment
from protocol.formats.checkpoint import SET_ASIDE, Checkpoint, Counters, load_into
from protocol.messages import Report
from protocol.meters import Heartbeat
from protocol.role import RoleContext, seeds
from protocol.settings import Section
from protocol.task_names import task_key
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

# The work below is written as generators that yield after each step: True if there is nothing to do.
Work = Generator[bool, None, bool]


class Evaluator:
    """It ends once weights earn `stop.score`. A `final` one scores the checkpoint `latest` and ends."""

    def __init__(self, experiment: Experiment, role_context: RoleContext, final: bool = False) -> None:
        self._run, self._role_context = experiment.run, role_context
        prepare_process(self._run.actors.threads)
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights = WeightsClient(experiment, self._replay, torch.device("cpu"))
        self._best_path = role_context.folder.checkpoint("best")
        report = Report("evaluator", device="cpu", threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)
        seed = seeds(self._run.seed, "evaluator", *role_context.incarnation)
        judges = {task: self._judge_for(part, seed) for task, part in experiment.algorithms.items()}
        self._experiment, self._seed, self._evaluations = experiment, seed, 0
        self._judge = AllTasks(judges) if experiment.multitask else next(iter(judges.values()))
        self._work: Iterator[bool] = (
            self._score_file(role_context.folder.checkpoint("latest")) if final else self._follow()
        )

    def _judge_for(self, algorithm: Algorithm[Section], seed: np.random.SeedSequence) -> Scorer:
        policy, game = algorithm.policy(self._weights.networks, None), algorithm.task.game
        if game and game.players == 2:
            return Ladder(algorithm, game, policy, self._role_context, seed, self._heartbeat)
        return MeanReturn(algorithm, policy, seed, self._heartbeat)

    def step(self, wait: float) -> bool:
        idle = next(self._work, None)
        self._replay.poll()
        self._heartbeat.beat(self._weights.info)
        if idle:
            time.sleep(wait)
            self._heartbeat.waited += wait
        return idle is not None

    def _follow(self) -> Iterator[bool]:
        folder, resumed = self._role_context.folder, self._role_context.incarnation[0] > 0
        # After a reset of `best`, the untrained weights are no candidate for it.
        if not (self._best_path.exists() or any(folder.checkpoints.glob(f"{SET_ASIDE}*/best"))):
            untrained = folder.checkpoint(0)
            while not (untrained.exists() or (resumed and folder.checkpoint("latest").exists())):
                yield True
            if untrained.exists() and (yield from self._score_file(untrained)):
                return
        clock = self._role_context.clock
        while True:
            scored = self._weights.info
            while self._weights.info.updates == scored.updates:
                self._weights.ask()
                while self._weights.asking:
                    yield True
            began = clock()
            if (yield from self._score()):
                return
            rested = began + (clock() - began) / self._run.evaluation.share
            while clock() < rested:
                yield True

    def _score_file(self, path: Path) -> Work:
        checkpoint = Checkpoint.read(path)
        load_into(self._weights.networks, checkpoint.networks, path)
        self._weights.info = checkpoint.counters.weights
        return (yield from self._score())

    def _score(self) -> Work:
        """Returns whether the weights have earned `stop.score`."""
        settings, goal, info = self._run.evaluation, self._run.stop.score, self._weights.info
        best = Checkpoint.read(self._best_path) if self._best_path.exists() else None
        verdict = yield from self._judge.assess(info.updates, settings.episodes, best)
        if verdict.score >= goal:
            # Fresh episodes: those that picked these weights out flatter them.
            verdict = yield from self._judge.assess(info.updates, settings.full_episodes, best)
        earned = verdict.score >= goal
        kept = earned or verdict.beats_best
        if kept:
            counters = Counters(info, info.updates, info.env_steps, score=verdict.score)
            Checkpoint(counters, self._weights.networks.state_dict()).write(self._best_path)
        folder = self._role_context.folder
        where = {"step": info.updates, "env_steps": info.env_steps, "seconds": self._role_context.seconds}
        folder.record("evaluation", where | verdict.values)
        folder.log(f"Evaluation of step {info.updates:,}: {verdict.text}{', kept as best' if kept else ''}")
        for task, own in verdict.tasks.items():
            folder.record("evaluation", where | own.values, task)
            folder.log(f"  {task}: {own.text}")
        if settings.video_every and self._evaluations % settings.video_every == 0:
            yield from self._record(info.updates)
        self._evaluations += 1
        return earned

    def _record(self, step: int) -> Iterator[bool]:
        videos = self._role_context.folder.path / "videos"
        videos.mkdir(exist_ok=True)
        for task, part in self._experiment.algorithms.items():
            recording = yield from record(part, part.policy(self._weights.networks, None), self._seed.spawn(1)[0])
            name = f"step-{step}-{task_key(task)}" if self._experiment.multitask else f"step-{step}"
            write_video(recording, videos / f"{name}.gif")

    def close(self) -> None:
        self._replay.channel.close()
        self._judge.close()
