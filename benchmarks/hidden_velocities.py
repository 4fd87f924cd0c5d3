"""A wrapper for CartPole, which leaves only the cart's position and the pole's angle to be seen."""

from gymnasium import spaces, wrappers


def hide(env):
    shown = spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return wrappers.TransformObservation(env, lambda observation: observation[::2], shown)
