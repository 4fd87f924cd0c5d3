"""The rehearsal of `repertory check` on every environment of Gymnasium, MiniGrid and highway-env, with the counts."""

import argparse
import importlib
import json
import re
from collections import Counter
from pathlib import Path

import gymnasium

from repertory import InputError
from repertory._commands.check import rehearse

PACKAGES = ("gymnasium", "minigrid", "highway_env")


def registered_ids() -> list[str]:
    for package in PACKAGES:
        importlib.import_module(package)
    return [env_id for env_id in gymnasium.registry if not env_id.startswith("Repertory/")]


def try_environment(preset: str, env_id: str) -> tuple[str, str]:
    """The outcome, which is "passed", "refused" or "crashed", and the error's last line."""
    try:
        list(rehearse(preset, {"env.id": env_id}))
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}".strip().splitlines()[-1]
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON file of outcomes. Ids that have passed in it are skipped")
    parser.add_argument("--preset", default="ppo")
    parser.add_argument("--only", default="", help="a regular expression that an id must contain")
    arguments = parser.parse_args()

    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    outcomes = results.setdefault(arguments.preset, {})
    ids = [env_id for env_id in registered_ids() if re.search(arguments.only, env_id)]
    for env_id in ids:
        if outcomes.get(env_id) == "passed":
            continue
        outcomes[env_id], reason = try_environment(arguments.preset, env_id)
        arguments.results.write_text(json.dumps(results, indent=1))
        if reason:
            print(f"{env_id}: {outcomes[env_id]}: {reason}", flush=True)
    counts = Counter(outcomes[env_id] for env_id in ids)
    print(
        f"{len(ids)} environments: {counts['passed']} passed, {counts['refused']} refused, {counts['crashed']} crashed"
    )


if __name__ == "__main__":
    main()
