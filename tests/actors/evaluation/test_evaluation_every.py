"""`evaluation.every`: evaluations at fixed environment steps."""

from harness import metrics, train_small

import repertory
from actors.evaluation.evaluator import Evaluator
from learner.publisher import EvaluationMarks
from learner.update import TrainingContext
from protocol.formats.checkpoint import Checkpoint
from protocol.formats.evaluation_queue import EvaluationQueue


def evaluated_at(run):
    return [row["env_steps"] for row in metrics(run, "evaluation")]


def test_seeds_line_up_through_a_resume_and_the_final_weights_are_evaluated(tmp_path):
    changes = {"evaluation.every": 150, "stop.steps": 500, "stop.updates": 0, "replay.samples_per_insert": 2}
    for seed in (1, 2):
        run = train_small(tmp_path / str(seed), changes, seed=seed)
        final = Checkpoint.read(run.path / "checkpoints/latest").counters
        assert evaluated_at(run) == [0, 150, 300, 450, final.env_steps]
        assert metrics(run, "evaluation")[-1]["step"] == final.updates
    repertory.resume(run, settings={"stop.steps": 1000}, serial=True)
    assert [steps for steps in evaluated_at(run)[:-1] if steps != final.env_steps] == list(range(0, 1000, 150))
    assert not any((run.path / "checkpoints/to-evaluate").iterdir())


def test_each_mark_gets_the_weights_of_its_moment_once_however_late_the_evaluator_and_whoever_restarts(stage):
    staged = stage({"evaluation.every": 100, "evaluation.max_steps": 3})
    networks = staged.experiment.networks()
    context = TrainingContext(staged.experiment.run.learner, next(networks.parameters()).device)

    def learn(*env_steps):
        marks = EvaluationMarks(100, staged.role_context(), networks, context)
        for steps in env_steps:
            marks.advance(steps)
            context.env_steps = steps
            context.updates += 1
        return marks

    learn(90, 100, 101, 350)
    context.env_steps = 0  # a new learner goes back to an old checkpoint
    learn(360, 400).close()
    queue = EvaluationQueue(staged.folder)
    # The evaluator was killed between recording the first mark and removing its file.
    staged.folder.record("evaluation", {"step": 0, "env_steps": 0, "seconds": 0})
    evaluator = Evaluator(staged.experiment, staged.role_context())
    while queue.waiting():
        evaluator.step(0)
    evaluator.close()
    rows = [(row["env_steps"], row["step"]) for row in staged.folder.recorded("evaluation")]
    assert rows == [(0, 0), (100, 2), (200, 3), (300, 3), (400, 6)]
