"""Gumbel self-play of Connect Four with mctx and pgx, compiled whole, on one core."""

from itertools import pairwise

from support.timing import rate, report, use_one_core

use_one_core()

import jax  # noqa: E402
import mctx  # noqa: E402
import numpy as np  # noqa: E402
import pgx  # noqa: E402
from jax import numpy as jnp  # noqa: E402
from pgx.experimental import auto_reset  # noqa: E402

SIMULATIONS = 32
game, random = pgx.make("connect_four"), np.random.default_rng(0)


def layer(*shape):
    return jnp.array(random.normal(0, np.prod(shape[:-1]) ** -0.5, shape), jnp.float32), jnp.zeros(shape[-1])


def dense(weights, features):
    return features @ weights[0] + weights[1]


def convolve(weights, planes):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(planes, weights[0], (1, 1), "SAME", dimension_numbers=layout) + weights[1]


def resnet(weights, planes):
    stem, *blocks, squeeze, hidden, head = weights
    planes = jax.nn.relu(convolve(stem, planes))
    for first, second in zip(blocks[::2], blocks[1::2], strict=True):
        planes = jax.nn.relu(planes + convolve(second, jax.nn.relu(convolve(first, planes))))
    return dense(head, jax.nn.relu(dense(hidden, jax.nn.relu(convolve(squeeze, planes)).reshape(len(planes), -1))))


def mlp(weights, planes):
    features = planes.reshape(len(planes), -1)
    for hidden in weights[:-1]:
        features = jax.nn.relu(dense(hidden, features))
    return dense(weights[-1], features)


def self_play(network, weights, games):
    def judge(weights, states):
        outputs = network(weights, states.observation.astype(jnp.float32))
        return jnp.where(states.legal_action_mask, outputs[:, 1:], -1e9), jnp.tanh(outputs[:, 0])

    def expand(weights, key, moves, states):
        following = jax.vmap(game.step)(states, moves)
        (logits, value), going = judge(weights, following), 1.0 - following.terminated
        reward = following.rewards[jnp.arange(games), states.current_player]
        return mctx.RecurrentFnOutput(
            reward=reward, discount=-going, prior_logits=logits, value=value * going
        ), following

    @jax.jit
    def move(weights, states, key):
        key, searching, resetting = jax.random.split(key, 3)
        logits, value = judge(weights, states)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=states)
        found = mctx.gumbel_muzero_policy(weights, searching, root, expand, SIMULATIONS, ~states.legal_action_mask)
        step = jax.vmap(auto_reset(game.step, game.init))
        return step(states, found.action, jax.random.split(resetting, games)), key, found.action_weights

    key = jax.random.PRNGKey(0)
    carried = [jax.jit(jax.vmap(game.init))(jax.random.split(key, games)), key]

    def work():
        *carried[:], _ = jax.block_until_ready(move(weights, *carried))
        return games * SIMULATIONS

    return rate(work)


deep = [
    layer(3, 3, 2, 32),
    *(layer(3, 3, 32, 32) for _ in range(8)),
    layer(1, 1, 32, 8),
    layer(336, 128),
    layer(128, 8),
]
flat = [layer(*pair) for pair in pairwise((84, 128, 128, 8))]
report(
    {
        "search resnet": max(self_play(resnet, deep, games) for games in (64, 256)),
        "search mlp": max(self_play(mlp, flat, games) for games in (256, 512, 1024)),
    }
)
