"""The hit rate of self-play's cache of evaluations, and its cost, in a serial run whose weights change as usual."""

import argparse
import time
from collections import Counter
from pathlib import Path

import repertory
from repertory._launch.config import parse_changes
from repertory.algorithms.alphazero import AlphaZero
from repertory.search.evaluation_cache import EvaluationCache

totals = Counter()
uncounted = AlphaZero.inference


def counted(algorithm, network, explore):
    """`AlphaZero.inference`, with counts and CPU times taken on both sides of self-play's cache."""
    cache = uncounted(algorithm, network, explore)
    if explore is None:
        return cache
    assert isinstance(cache, EvaluationCache)
    cache._evaluate = timed(cache._evaluate, "network")
    cached = timed(cache, "cache")

    def evaluate(observations):
        if not totals["warm"] and cache._version() > 2:  # until then the weights were untrained, and did not change
            totals.clear()
            totals["warm"] = cache._version()
        totals["weights"] = cache._version() - totals["warm"]
        totals["distinct"] += len({observation.tobytes() for observation in observations})
        return cached(observations)

    return evaluate


def timed(function, name):
    def call(observations):
        began = time.process_time()
        outputs = function(observations)
        totals[f"{name} seconds"] += time.process_time() - began
        totals[name] += len(observations)
        return outputs

    return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("run", type=Path, help="a new folder for the run")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    AlphaZero.inference = counted
    settings = {"algorithm.cache_megabytes": 100, "stop.minutes": 0, "stop.steps": arguments.steps}
    repertory.train(arguments.preset, out=arguments.run, settings=settings | parse_changes(arguments.set), serial=True)
    asked = totals["cache"]
    overhead = totals["cache seconds"] - totals["network seconds"]
    print(
        f"{asked:,} evaluations asked for, {asked // totals['weights']:,} for each set of weights. "
        f"Hits: {1 - totals['network'] / asked:.1%}, of which {1 - totals['distinct'] / asked:.1%} within a batch. "
        f"The cache takes {1e6 * overhead / asked:.1f} µs a position, "
        f"and the network {1e6 * totals['network seconds'] / totals['network']:.1f} µs."
    )


if __name__ == "__main__":
    main()
