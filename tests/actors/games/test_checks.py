import pytest
from boards import Corners, Endless, game_of, train_tiny

import repertory
from actors.games.checks import check_observation
from actors.games.own import OwnGame
from repertory._commands.check import rehearse


class Colourless(Corners):
    """Shows which cells are taken, and so all legal moves, but not who took them."""

    def observation(self):
        return self.cells.sum(0)

    def symmetry_maps(self):
        return []


@pytest.mark.parametrize("name", ["chess", "go(board_size=3)", "mancala", "2048", "pig(winscore=20)", "boards:Endless"])
def test_a_game_that_shows_its_position_is_accepted(name):
    check_observation(game_of(name), 0)


def test_a_hidden_part_is_found_even_if_it_changes_only_the_result():
    game = OwnGame(Colourless, {"goals": (0, 1, 2, 3, 8, 9, 10, 11)})
    with pytest.raises(repertory.InputError, match="Colourless hides part of the position"):
        check_observation(game, 0)


class LateFault(Endless):
    """Has no legal move after 900 moves."""

    def legal_actions(self):
        return [0, 1] * (self.moves[0] < 900)


@pytest.mark.parametrize(
    ("env", "cause"),
    [("openspiel:quoridor", "observation of quoridor hides"), (f"{__name__}:LateFault", "no move is legal")],
)
def test_check_and_train_refuse_the_same_games(tmp_path, env, cause):
    with pytest.raises(repertory.InputError, match=cause):
        list(rehearse("alphazero", {"env.id": env}))
    with pytest.raises(repertory.InputError, match=cause):
        train_tiny(tmp_path / "run", {"env.id": env})
    assert not (tmp_path / "run").exists()
