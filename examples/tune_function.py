"""An outside actor that tunes a black-box function. It needs no torch.

repertory train magic-outside --out runs/tune --detach
python tune_function.py runs/tune/connection.json
"""

import sys

import numpy as np

import repertory


def black_box(context, params):
    """Put your own function here. Each param lies between -1 and 1, and higher values are better."""
    best = np.stack([context[:, 0] * context[:, 1], np.sin(2 * context[:, 0]) / 2], axis=1)
    return -np.square(params - best).sum(axis=1)


random = np.random.default_rng()
try:
    with repertory.connect(sys.argv[1]) as run:
        while True:
            context = random.uniform(-1, 1, (64, 2)).astype(np.float32)
            params, _, version = run.act(context)
            value = black_box(context, params).astype(np.float32)
            run.add("experience", {"context": context, "params": params, "value": value, "weights_version": version})
            run.add_result(value.mean(), length=1)
except TimeoutError:
    print("The run has ended. repertory.load(RUN).act(context) gives the tuned params.")
