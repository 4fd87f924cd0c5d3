import pytest
from boards import Corners, game_of

from actors.games.observation_check import hidden_position_warnings
from actors.games.own import OwnGame
from repertory._commands.check import rehearse


class Colourless(Corners):
    """Shows which cells are taken, and so all legal moves, but not who took them."""

    def observation(self):
        return self.cells.sum(0)

    def symmetry_maps(self):
        return []


@pytest.mark.parametrize("name", ["chess", "go(board_size=3)", "mancala", "2048", "pig(winscore=20)", "boards:Endless"])
def test_a_game_that_shows_its_position_gets_no_warning(name):
    assert hidden_position_warnings(game_of(name), 500) == []


def test_a_hidden_part_is_found_even_if_it_changes_only_the_result():
    game = OwnGame(Colourless, {"goals": (0, 1, 2, 3, 8, 9, 10, 11)})
    assert "Colourless hides part of the position" in hidden_position_warnings(game, 500)[0]


def test_check_warns_of_quoridors_hidden_walls():
    lines = rehearse("alphazero", {"env.id": "openspiel:quoridor"})
    assert any(line.startswith("Warning: the observation of quoridor hides") for line in lines)
