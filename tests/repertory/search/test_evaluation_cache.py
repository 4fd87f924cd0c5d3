import numpy as np
import pytest
from boards import after, game_of, scrambled, searched, tiny_algorithm

from repertory.search.evaluation_cache import EvaluationCache


@pytest.mark.parametrize("name", ["connect_four", "mancala"])  # booleans and floats
def test_a_search_is_the_same_with_the_cache_and_evaluates_no_position_twice(name):
    game, evaluated = game_of(name), []
    states = [after(game, moves) for moves in ([], [1], [], [2])]

    def network(frames):
        evaluated.extend(frame.tobytes() for frame in frames)
        return scrambled(game)(frames)

    plain, _ = searched(game, states, scrambled(game), simulations=50)
    cached, _ = searched(game, states, EvaluationCache(network, lambda: 0, 1e9), simulations=50)
    assert np.array_equal(plain.policy, cached.policy) and cached.value == pytest.approx(plain.value)
    assert len(set(evaluated)) == len(evaluated) <= 3 * 51


def test_a_full_cache_starts_again():
    batches = []

    def double(frames):
        batches.append(frames[:, 0].tolist())
        return [2 * frames]

    cache = EvaluationCache(double, lambda: 0, max_bytes=400)  # room for three entries
    for values in ([1, 2, 1], [2, 3], [3, 1]):
        assert cache(np.array(values)[:, None])[0][:, 0].tolist() == [2 * value for value in values]
    assert batches == [[1, 2], [3], [3, 1]]


def test_new_weights_empty_the_cache():
    algorithm = tiny_algorithm({"algorithm.cache_megabytes": 1})
    networks, others = algorithm.networks().eval(), algorithm.networks().eval()
    frames = algorithm.game.inspect(algorithm.game.initial(1)).observation
    evaluate = algorithm.inference(networks["network"], None)
    before = evaluate(frames)[1]
    networks.load_state_dict(others.state_dict())
    assert before != evaluate(frames)[1] == algorithm.inference(others["network"], None)(frames)[1]
