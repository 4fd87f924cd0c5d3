"""The evaluator role: it scores the learner's weights during a run, and saves the best as `checkpoints/best`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec import structs
from torch import nn

from actors.evaluation.play import Work
from actors.evaluation.run_videos import RunVideos
from actors.evaluation.scoring import Mode, ScorerContext, all_tasks, challenge
from actors.evaluation.several_agents import SeveralAgents
from actors.evaluation.single_agent import SingleAgent
from actors.evaluation.two_players import TwoPlayers
from actors.weights import WeightsClient
from protocol.devices import prepare_process
from protocol.formats.checkpoint import SET_ASIDE, Checkpoint, Counters, load_into
from protocol.formats.evaluation_queue import EvaluationQueue
from protocol.formats.metrics import format_score
from protocol.formats.run_folder import config_text
from protocol.interfaces.algorithm import Algorithm
from protocol.interfaces.experiment import Experiment
from protocol.messages import Report
from protocol.process.lifecycle import PROGRESS
from protocol.process.meters import Heartbeat
from protocol.process.role import RoleContext, seeds
from protocol.settings import Section
from protocol.transport.channel import Channel
from protocol.transport.client import ReplayClient

# Pieces of work in one turn of a serial run under `evaluation.every`. With one, the queue would outgrow the evaluator.
SERIAL_PIECES = 64


def evaluation_mode(algorithm: Algorithm[Section], networks: nn.ModuleDict) -> Mode:
    """The one place that chooses how a task is evaluated."""
    game = algorithm.task.game
    if algorithm.task.agents:
        return SeveralAgents(algorithm, networks)
    if game and game.players == 2:
        return TwoPlayers(algorithm, networks, game)
    return SingleAgent(algorithm, networks)


class Evaluator:
    """Evaluates the untrained weights and then the newest ones, until some reach `stop.score`.

    Under `evaluation.every`, it evaluates the weights that the learner has queued instead. With `final`, it evaluates
    what is left in that queue and `checkpoints/latest`, and finishes.

    Where it shares its environments with an actor, it says that it `wants_turn`, and plays once it `has_turn`.
    """

    def __init__(
        self,
        experiment: Experiment,
        role_context: RoleContext,
        final: bool = False,
        mode_of: Callable[[Algorithm[Section], nn.ModuleDict], Mode] = evaluation_mode,
    ) -> None:
        self._run = experiment.run
        self._config = config_text(self._run, masked=True)
        self._role_context = role_context
        prepare_process(self._run.actors.threads)
        self._replay = ReplayClient(Channel(role_context.connect()))
        self._weights = WeightsClient(experiment, self._replay, torch.device("cpu"))
        self._best_path = role_context.folder.checkpoint("best")
        report = Report("evaluator", device="cpu", threads=torch.get_num_threads())
        self._heartbeat = Heartbeat(self._replay.channel, report)
        self._seed = seeds(self._run.seed, "evaluator", *role_context.incarnation)
        self._random = np.random.default_rng(self._seed.spawn(1)[0])
        self._final = final
        self.wants_turn = False
        self.has_turn = True
        self._evaluations = 0
        self._modes = [mode_of(one, self._weights.networks) for one in experiment.algorithms.values()]
        context = ScorerContext(role_context, self._seed, self._heartbeat, lambda: self._weights.info.env_steps)
        scorers = {task: mode.scorer(context) for task, mode in zip(experiment.algorithms, self._modes, strict=True)}
        self._assess = partial(all_tasks, scorers) if experiment.multitask else next(iter(scorers.values()))
        self._videos = RunVideos(self._modes, role_context)
        self._queue = EvaluationQueue(role_context.folder)
        self._work: Work[None]  # which yields True while it is idle
        if final:
            self._work = self._evaluate_final_weights()
        elif self._run.evaluation.every:
            self._work = self._follow_queue()
        else:
            self._work = self._evaluate_during_training()

    def step(self, wait: float) -> bool:
        """Do one small piece of work, or sleep for `wait` seconds if there is none. Returns False once finished."""
        pieces = SERIAL_PIECES if self._run.evaluation.every and not wait else 1
        for _ in range(pieces):
            idle = next(self._work, None)
            PROGRESS.count += 1
            if idle is not False:
                break
        self._replay.poll()
        self._heartbeat.beat(self._weights.info)
        if idle and wait:  # even a sleep of 0 takes 50 µs, which a serial run would pay at every turn
            time.sleep(wait)
            self._heartbeat.waited += wait
        return idle is not None

    def _evaluate_during_training(self) -> Work[None]:
        """Evaluate newer weights again and again, resting in between to stay within `evaluation.share`."""
        folder = self._role_context.folder
        resumed = self._role_context.incarnation[0] > 0
        if self._start_is_unscored():
            untrained = folder.checkpoint(0)
            while not (untrained.exists() or (resumed and folder.checkpoint("latest").exists())):
                yield True
            if untrained.exists() and (yield from self._evaluate_checkpoint(untrained)):
                return
        clock = self._role_context.clock
        while True:
            evaluated = self._weights.info
            while self._weights.info.updates == evaluated.updates:
                self._weights.ask()
                while self._weights.asking:
                    yield True
            yield from self._await_turn()
            began = clock()
            if (yield from self._evaluate()):
                return
            rest_until = began + (clock() - began) / self._run.evaluation.share
            while clock() < rest_until:
                yield True

    def _start_is_unscored(self) -> bool:
        """False also if a resume has set `best` aside, as the first weights must not take its place."""
        return not (self._best_path.exists() or any(self._role_context.folder.checkpoints.glob(f"{SET_ASIDE}*/best")))

    def _await_turn(self) -> Work[None]:
        self.wants_turn = True
        while not self.has_turn:
            yield True

    def _follow_queue(self) -> Work[None]:
        while True:
            for marks in self._queue.waiting():
                if (yield from self._evaluate_queued(marks)):
                    return
            yield True

    def _evaluate_final_weights(self) -> Work[None]:
        for marks in self._queue.waiting():
            yield from self._evaluate_queued(marks)
        folder = self._role_context.folder
        start, latest = folder.checkpoint(0), folder.checkpoint("latest")
        # A short run ends before its first evaluation. But trained weights may have been the best, and under short
        # episodes no training return shows where it began.
        start_matters = self._run.learner.init_from or self._run.actors.short_episodes
        if start_matters and self._start_is_unscored() and start.exists():
            yield from self._evaluate_checkpoint(start)
        if self._run.evaluation.every:
            checkpoint = Checkpoint.read(latest)
            info = checkpoint.counters.weights
            evaluated = {(row["step"], row["env_steps"]) for row in folder.recorded("evaluation")}
            if (info.updates, info.env_steps) in evaluated:  # the run ended on a mark
                self._load(checkpoint, latest)
                self._render_last()
                return
        yield from self._evaluate_checkpoint(latest)
        self._render_last()

    def _evaluate_queued(self, marks: range) -> Work[bool]:
        reached_goal = False
        last = self._queue.last_evaluated()
        if new := [mark for mark in marks if mark > last]:  # a kill may have come between recording and removing
            checkpoint, seconds = self._queue.read(marks)
            self._load(checkpoint, "checkpoints/to-evaluate")
            reached_goal = yield from self._evaluate(new, seconds)
        self._queue.remove(marks)
        return reached_goal

    def _evaluate_checkpoint(self, path: Path) -> Work[bool]:
        self._load(Checkpoint.read(path), path)
        return (yield from self._evaluate())

    def _load(self, checkpoint: Checkpoint, source: object) -> None:
        load_into(self._weights.networks, checkpoint.networks, source)
        self._weights.info = checkpoint.counters.weights

    def _evaluate(self, marks: Sequence[int] = (), seconds: float | None = None) -> Work[bool]:
        """Score the current weights, log the result, and save them if they are the best so far.

        Queued weights are recorded at each of their `marks`, and at the `seconds` when they were queued. Returns
        whether the weights reached `stop.score`.
        """
        yield from self._await_turn()
        settings = self._run.evaluation
        goal = self._run.stop.score
        info = self._weights.info
        best = Checkpoint.read(self._best_path) if self._best_path.exists() else None
        result = yield from self._assess(info.updates, settings.episodes, best)
        if result.score >= goal:
            # Confirm on fresh episodes: the score that singled these weights out is biased upwards.
            result = yield from self._assess(info.updates, settings.full_episodes, best)
        reached_goal = result.score >= goal
        is_best, score, remark = reached_goal or result.beats_best, result.score, ""
        # The final weights get their challenge whatever they scored, as bad luck would cost them their only one.
        challenges = (result.beats_best or self._final) and not reached_goal
        if challenges and result.rematch and best and best.counters.updates != info.updates:
            networks = self._weights.networks
            verdict = yield from challenge(
                result.rematch, networks, best, settings, info.env_steps, self._heartbeat, self._random
            )
            is_best, score = verdict.challenger >= verdict.holder, verdict.challenger
            scores = f"{format_score(verdict.challenger)} against the best's {format_score(verdict.holder)}"
            remark = f"; on {verdict.episodes} fresh episodes {scores}"
            if not is_best:  # a score that luck had raised would keep better weights from challenging
                replace(best, counters=structs.replace(best.counters, score=verdict.holder)).write(self._best_path)
        if is_best:
            counters = Counters(info, info.updates, info.env_steps, score=score)
            Checkpoint(counters, self._weights.networks.state_dict(), settings=self._config).write(self._best_path)
        folder = self._role_context.folder
        for env_steps in marks or [info.env_steps]:
            progress = {"step": info.updates, "env_steps": env_steps, "seconds": seconds or self._role_context.seconds}
            folder.record("evaluation", progress | result.values)
            for task, task_result in result.tasks.items():
                folder.record("evaluation", progress | task_result.values, task)
        at_mark = f", at {marks[-1]:,} env steps" if marks else ""
        saved = ", saved as checkpoints/best" if is_best else ""
        folder.log(f"Evaluation after {info.updates:,} updates{at_mark}: {result.text}{remark}{saved}")
        for task, task_result in result.tasks.items():
            folder.log(f"  {task}: {task_result.text}")
        if settings.video_every and self._evaluations % settings.video_every == 0:
            self.close_environments()  # a video takes a copy of its own, within `actors.environments`
            yield from self._videos.record_each_task(info.updates, self._seed)
        self._videos.note(result.watched, info.updates)
        self._evaluations += 1
        if reached_goal and not self._final:
            self._render_last()
        self.wants_turn = False
        return reached_goal

    def _render_last(self) -> None:
        self.close_environments()
        self._videos.draw()
        self._videos.render_last(self._weights.info.updates)

    def close_environments(self) -> None:
        for mode in self._modes:
            mode.close()

    def close(self) -> None:
        self._replay.channel.close()
        self._work.close()  # it may be recording a video
        self.close_environments()
        self._videos.draw()
