"""Rejax's PPO on CartPole: 32 or 512 environments of 64 steps, 4 epochs of 8 minibatches, two tanh networks of 64x64.

It steps gymnax's CartPole, which is written in JAX and compiled into one program with the updates. Compilation is not
timed, and evaluation is off.
"""

import jax
from rejax import PPO
from support.timing import rate, report

STEPS_PER_CALL = 2 * 512 * 64


def ppo(environments):
    settings = {"num_envs": environments, "num_steps": 64, "num_epochs": 4, "num_minibatches": 8}
    settings |= {"total_timesteps": STEPS_PER_CALL, "eval_freq": STEPS_PER_CALL, "skip_initial_evaluation": True}
    networks = {"hidden_layer_sizes": (64, 64), "activation": "tanh"}
    algorithm = PPO.create(env="CartPole-v1", agent_kwargs=networks, **settings).replace(eval_callback=lambda *_: None)
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(0))
    # Compiled ahead of time, so that no timed call can compile again.
    train = jax.jit(lambda state: algorithm.train(train_state=state)[0]).lower(state).compile()

    def learn():
        nonlocal state
        before = int(state.global_step)
        state = jax.block_until_ready(train(state))
        return int(state.global_step) - before

    return rate(learn, 4)


report({"ppo": ppo(32), "ppo 512": ppo(512)})
