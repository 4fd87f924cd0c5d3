"""`evaluation.score`, where the return and the success part ways."""

import pytest
from harness import train_small

import repertory
from actors.evaluation.play import Ending, Results, alone
from protocol.errors import InputError
from protocol.formats.checkpoint import Checkpoint


def test_an_episode_without_the_statistic_has_failed_or_counts_as_the_worst():
    reported = [{"is_success": 1.0, "speed": 7.0}, {"speed": 3.0}, {}]
    results = Results([Ending([5.0], 1, statistics) for statistics in reported], alone(3))
    assert results.scored_by("success").tolist() == [1, 0, 0]
    assert results.scored_by("speed").tolist() == [7, 3, 3]
    with pytest.raises(InputError, match="are: is_success, speed"):
        results.scored_by("sped")


@pytest.mark.parametrize(("score", "greedy"), [("success", 0), ("speed", 3)])
def test_the_status_and_best_go_by_the_chosen_score(tmp_path, score, greedy):
    changes = {"env.id": "goals:Gamble", "evaluation.score": score, "evaluation.episodes": 4, "stop.updates": 200}
    run = train_small(tmp_path, changes | {"algorithm.epsilon": 0.5})
    result = repertory.evaluate(run, episodes=4)
    assert (result["mean_return"], result["chosen_score"], run.status()["score"]) == (1, greedy, greedy)
    best = Checkpoint.read(tmp_path / "checkpoints/best").counters.score
    assert best == max(row["chosen_score"] for row in run.metrics("evaluation"))
