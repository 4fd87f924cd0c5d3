import numpy as np
import pytest
from boards import Corners, after, game_of

from actors.games.checks import check_rules
from actors.games.own import OwnGame
from protocol.errors import InputError


class Ring(Corners):
    """Has a vector for an observation, and a symmetry that is not its own inverse."""

    def observation(self):
        return self.cells

    def symmetry_maps(self):
        return [(lambda cells: np.roll(cells, 3, axis=1), (np.arange(12) + 3) % 12)]


@pytest.mark.parametrize(
    ("game", "moves", "images"),
    [(OwnGame(Corners, {}), [0, 5, 9], [3, 6, 10]), (OwnGame(Ring, {"goals": [0, 3, 6, 9]}), [0, 5, 10], [3, 8, 1])],
)
def test_a_declared_symmetry_turns_a_position_into_its_image(game, moves, images):
    seen = game.inspect(game.adopt([after(game, moves), after(game, images)]))
    flat, legal = seen.observation.reshape(2, -1), seen.legal(12)
    assert (flat[0][game.symmetries.features] == flat).all()
    assert (legal[0][game.symmetries.actions] == legal).all()
    assert check_rules(game, 20, 10).endswith("Symmetries that held: 1")


@pytest.mark.parametrize("luck", [False, True])
@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"moves": list(range(12))}, "is not a symmetry"),
        ({"goals": [0, 1, 4, 5]}, "the results do not match"),
        ({"moves": [0] * 12}, "each move from 0 to 11 once"),
    ],
)
def test_a_false_symmetry_is_refused(kwargs, cause, luck):
    with pytest.raises(InputError, match=cause):
        check_rules(game_of("boards:Corners", luck=luck, **kwargs), 20, 10)


def test_a_symmetry_is_tested_through_chance_but_not_from_a_start_that_it_changes():
    assert check_rules(game_of("boards:Corners", luck=True), 20, 10).endswith("held: 1")
    assert "1 more could not be tested" in check_rules(game_of("boards:Corners", taken=[1]), 20, 10)
    assert game_of("boards:Corners", taken=[1]).symmetries is None  # so nothing is learned under it
