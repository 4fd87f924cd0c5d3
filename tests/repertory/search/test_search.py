"""The search, against a recursive one written from the papers, and against positions worked out by hand."""

import math
from functools import partial

import numpy as np
import pytest
from boards import after, game_of, scrambled, searched, uniform

from repertory.search.rules import halving_schedule
from repertory.search.second_opinion import SecondOpinion

RULES = pytest.mark.parametrize("rule", ["puct", "gumbel"])


class ReferenceNode:
    """One node of a recursive search, written from the papers. Its values are player 0's."""

    def __init__(self, game, evaluate, state):
        self.game = game
        self.evaluate = evaluate
        self.state = state
        self.children = {}
        self.visits = 0
        self.total = 0.0
        self.exact = None  # the proven value
        if state.is_terminal():
            self.exact = self.estimate = state.returns()[0]
            return
        self.sign = 1 - 2 * state.current_player()
        self.moves = state.legal_actions()
        logits, values = evaluate(game.inspect(game.adopt([state])).observation)
        self.prior = softmax({move: logits[0, move] for move in self.moves})
        self.estimate = self.sign * values[0]

    @property
    def value(self):
        return self.total / self.visits if self.exact is None else self.exact

    def n(self, move):
        return self.children[move].visits if move in self.children else 0

    def q(self, move, default):
        """The Q-value for the player to move, or `default` if the move is unvisited, scaled to [0, 1]."""
        return (1 + (self.sign * self.children[move].value if self.n(move) else default)) / 2

    def open_moves(self):
        """The moves that are not proven to lose."""
        return [move for move in self.moves if not self.n(move) or self.children[move].exact != -self.sign]

    def puct(self):
        def score(move):
            bonus = 1.25 * self.prior[move] * math.sqrt(self.visits) / (1 + self.n(move))
            return self.q(move, self.sign * self.value) + bonus

        return max(self.open_moves(), key=score)

    def improved_logits(self):
        visits, seen = sum(map(self.n, self.moves)), list(self.children)
        mean = sum(self.prior[move] * self.children[move].value for move in seen) / (
            sum(self.prior[move] for move in seen) or 1
        )
        mixed = self.sign * (self.estimate + visits * mean) / (1 + visits)
        scale = (50 + max(map(self.n, self.moves))) * 0.3
        return {move: math.log(self.prior[move]) + scale * self.q(move, mixed) for move in self.moves}

    def gumbel(self):
        policy, visits = softmax(self.improved_logits()), sum(map(self.n, self.moves))
        return max(self.open_moves(), key=lambda move: policy[move] - self.n(move) / (1 + visits))

    def simulate(self, rule, move=None):
        if self.exact is not None:
            value = self.exact
        elif not self.visits:
            value = self.estimate
        else:
            move = getattr(self, rule)() if move is None else move
            if move not in self.children:
                self.children[move] = ReferenceNode(self.game, self.evaluate, self.state.child(move))
            value = self.children[move].simulate(rule)
            proven = [self.sign * child.exact for child in self.children.values() if child.exact is not None]
            if 1 in proven or len(proven) == len(self.moves):
                self.exact = self.sign * max(proven)
        self.visits += 1
        self.total += value
        return value


def softmax(logits):
    total = sum(math.exp(logit - max(logits.values())) for logit in logits.values())
    return {move: math.exp(logit - max(logits.values())) / total for move, logit in logits.items()}


def random_states(game, count, moves):
    """`count` unfinished states, each after up to `moves` random moves."""
    random = np.random.default_rng(1)
    states = []
    while len(states) < count:
        state = game.new_state()
        for _ in range(random.integers(moves + 1)):
            if not state.is_terminal():
                state.apply_action(random.choice(state.legal_actions()))
        if not state.is_terminal():
            states.append(state)
    return states


def root_edges(tree, game):
    return tree.edges[tree.nodes["first"][game] : tree.nodes["stop"][game]]


@pytest.mark.parametrize(
    ("name", "moves"), [("tic_tac_toe", 5), ("connect_four", 25), ("mancala", 40), ("dots_and_boxes", 8)]
)
def test_puct_visits_what_a_plain_recursive_search_visits(name, moves):
    game = game_of(name)
    states, evaluate = random_states(game, 12, moves), scrambled(game)
    _, tree = searched(game, states, evaluate, "puct", 60)
    for index, state in enumerate(states):
        reference = ReferenceNode(game, evaluate, state)
        while reference.visits <= 60 and reference.exact is None:
            reference.simulate("puct")
        assert root_edges(tree, index)["visits"].tolist() == [reference.n(move) for move in reference.moves]
        assert tree.nodes["value"][index] == pytest.approx(reference.sign * reference.value, abs=1e-4)


@pytest.mark.parametrize("name", ["connect_four", "mancala"])
def test_gumbel_halves_and_improves_the_policy_as_a_plain_search_does(name):
    game = game_of(name)
    states = [state for state in random_states(game, 20, 3) if len(state.legal_actions()) >= 4]
    result, _ = searched(game, states, scrambled(game), "gumbel", 32, candidates=4)
    for index, state in enumerate(states):
        reference = ReferenceNode(game, scrambled(game), state)
        reference.simulate("gumbel")
        alive = reference.moves
        for width in (4, 4, 4, 4, 2, 2, 2, 2, 2, 2, 2, 2):  # 16 simulations for each of two phases
            waiting, alive = list(alive), []
            for _ in range(width):
                alive.append(max(waiting, key=reference.improved_logits().get))
                waiting.remove(alive[-1])
                reference.simulate("gumbel", alive[-1])
        policy = softmax(reference.improved_logits())
        assert result.move[index] == max(alive, key=policy.get)
        assert result.policy[index, reference.moves] == pytest.approx(list(policy.values()), abs=1e-4)


def test_sequential_halving_gives_each_phase_an_equal_budget():
    assert halving_schedule(4, 16)[4].tolist() == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]
    assert halving_schedule(4, 3)[1].tolist() == [0, 1, 2]


@RULES
def test_a_uniform_network_takes_the_win_and_makes_the_block(rule):
    game = game_of("tic_tac_toe")
    result, tree = searched(game, [after(game, [0, 3, 1, 4]), after(game, [0, 4, 1])], rule=rule)
    assert result.move.tolist() == [2, 2]
    assert (tree.nodes["solved"][0], result.value[0], result.policy[0, 2]) == (True, 1, 1)


@RULES
def test_a_lost_position_is_proven_and_the_longest_defence_is_played(rule):
    """O must block 8, and then X forks."""
    game = game_of("tic_tac_toe")
    result, _ = searched(game, [after(game, [0, 1, 4])], rule=rule, simulations=3000)
    assert (result.value[0], result.move[0]) == (-1, 8)


@RULES
def test_the_sign_follows_the_mover_through_repeated_turns(rule):
    def minimax(state):
        if state.is_terminal():
            return state.returns()[0]
        return (min if state.current_player() else max)(minimax(state.child(move)) for move in state.legal_actions())

    game = game_of("dots_and_boxes", num_rows=1, num_cols=2)
    states = [state for state in random_states(game, 30, 6) if len(state.history()) > 1]
    result, _ = searched(game, states, rule=rule, simulations=5000, value_scale=0.0)
    for state, move, value in zip(states, result.move, result.value, strict=True):
        assert value == minimax(state) * (1 - 2 * state.current_player())
        assert minimax(state.child(move)) == minimax(state)


@RULES
def test_a_gamble_worth_0_8_beats_a_sure_0_5(rule):
    game = game_of("boards:Gamble")
    result, _ = searched(game, [game.new_state()], rule=rule)
    assert (result.move[0], result.value[0]) == (1, pytest.approx(0.8, abs=0.03))


def test_chance_is_sampled_by_its_probabilities_and_costs_no_simulation():
    game = game_of("pig")
    _, tree = searched(game, [game.new_state()] * 50, simulations=100)
    assert (tree.games["simulations"] == 100).all()
    dice = [tree.nodes[root_edges(tree, index)["child"][0]] for index in range(50)]
    visits = sum(tree.edges["visits"][die["first"] : die["stop"]] for die in dice)
    assert visits / visits.sum() == pytest.approx([1 / 6] * 6, abs=0.03)


@RULES
def test_a_huge_illegal_logit_and_a_tiny_temperature_leave_finite_priors(rule):
    game = game_of("tic_tac_toe")

    def evaluate(frames):
        return np.tile([1000.0, 0, 0, 0, 500, 0, 0, 0, 0], (len(frames), 1)), np.zeros(len(frames))

    result, tree = searched(game, [after(game, [0])], evaluate, rule, 50, temperature=0.001)
    assert np.isfinite(tree.edges["prior"][: tree.edge_count]).all()
    assert (result.move[0], result.policy[0, 0], result.policy.sum()) == (4, 0, pytest.approx(1))


@RULES
def test_a_search_of_a_game_that_cycles_returns(rule):
    game = game_of("boards:Endless")
    assert searched(game, [game.new_state()], rule=rule, simulations=300)[1].node_count == 301


def test_the_network_is_called_once_for_each_simulation_of_the_whole_batch():
    game, sizes = game_of("connect_four"), []

    def evaluate(frames):
        sizes.append(len(frames))
        return uniform(game)(frames)

    searched(game, [game.new_state()] * 100, evaluate, "gumbel", 16)
    assert sizes == [100] * 17


def test_only_legal_moves_of_chess_are_stored():
    game = game_of("chess")
    _, tree = searched(game, [game.new_state()], simulations=10)
    assert tree.root_edges == 20
    assert tree.edge_count < 11 * 35


def test_puct_draws_its_move_from_the_visits_and_noise_varies_them():
    game = game_of("connect_four")
    states = [game.new_state()] * 3000
    result, _ = searched(game, states, scrambled(game), "puct", 12, temperature=1.0, noise_share=0.0)
    assert (result.policy == result.policy[0]).all()
    assert np.bincount(result.move, minlength=7) / 3000 == pytest.approx(result.policy[0], abs=0.03)
    result, tree = searched(game, states[:50], None, "puct", 12, temperature=0.0, noise_share=0.5)
    assert (result.move == result.policy.argmax(1)).all()
    priors = tree.edges["prior"][: tree.root_edges].reshape(50, 7)
    assert priors.sum(1) == pytest.approx(1)
    assert 0.5 / 7 <= priors.min() < 0.1


def test_the_large_network_evaluates_the_most_visited_nodes_and_is_blended_in():
    game, seen = game_of("connect_four"), []

    def small(frames):
        return np.tile(np.eye(7)[3] * 20, (len(frames), 1)), np.zeros(len(frames))

    def large(frames):
        """Player 0 is worth 0.6."""
        seen.append(frames[0, ..., :2].sum(axis=(0, 2)).tolist())
        return np.tile(np.log([1, 1, 1, 94, 1, 1, 1]), (1, 1)), 0.6 - 1.2 * frames[:, 0, 0, -1]

    extend = partial(SecondOpinion, evaluate=large, share=0.5, value_weight=0.25, prior_weight=0.5)
    _, tree = searched(game, [game.new_state()], small, simulations=6, extend=extend)
    assert seen == [[0, 0, 0, stones, 0, 0, 0] for stones in range(4)]
    assert tree.nodes["value"][0] == pytest.approx(0.25 * 0.6)
    assert root_edges(tree, 0)["prior"][2:4] == pytest.approx([0.005, 0.97])


def test_an_unbounded_range_of_values_grows_to_cover_the_blended_ones():
    """The small network says 0 everywhere, and the large one 0.8 with half the weight."""
    game = game_of("catch")

    def constant(value):
        return lambda frames: (np.tile([0.0, 20, 0], (len(frames), 1)), np.full(len(frames), value))

    extend = partial(SecondOpinion, evaluate=constant(0.8), share=1.0, value_weight=0.5, prior_weight=0.5)
    _, tree = searched(game, [after(game, [0])], constant(0.0), simulations=3, extend=extend)
    assert (tree.games["low"][0], tree.games["high"][0]) == pytest.approx((0, 0.4))
