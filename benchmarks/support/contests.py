"""Installs other libraries (peers), each in a venv of its own, and runs their scripts and ours without a network."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

from support.commands import BENCHMARKS
from support.timing import MARK

TORCH = f"torch=={version('torch').partition('+')[0]}"
# The `pip install` calls for each peer. The first package of the last call is the peer itself.
PEERS = {
    "reverb": [["dm-reverb[tensorflow]", "psutil"]],
    "cpprb": [["cpprb"]],
    "mctx": [["mctx", "jax", "pgx"]],
    "openspiel": [[TORCH], ["open_spiel"]],
    "rllib": [[TORCH], ["ray[rllib]"]],
    "sb3": [[TORCH], ["stable-baselines3", "minatar", "gymnasium[mujoco]", "box2d", "pygame-ce"]],
    "sbx": [[TORCH], ["sbx-rl", "gymnasium[mujoco]", "box2d", "pygame-ce"]],
    "rejax": [["rejax", "gymnax==0.0.9"]],
    "rl_games": [[TORCH], ["rl-games", "envpool"]],
    "sample_factory": [[TORCH], ["sample-factory", "mujoco", "imageio"]],
}


def install(folder: Path, peer: str) -> str:
    """Install a peer in its venv, unless that is done. Returns its name and version."""
    python, stamp = folder / peer / "bin/python", folder / peer / "version"
    if not stamp.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        for packages in PEERS[peer]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        name = PEERS[peer][-1][0].partition("[")[0]
        ask = f"import importlib.metadata as m; print({name!r}, m.version({name!r}))"
        stamp.write_bytes(subprocess.check_output([python, "-c", ask]))
    return stamp.read_text().strip()


def contest(folder: Path, name: str, *arguments: str, script: str = "") -> dict[str, float]:
    """Run our script `speed/NAME.py`, or the peer's, with `folder` and `arguments`. Returns its figures.

    A peer's script is `peers/with_NAME.py`, unless `script` names another of that folder.
    """
    command = (
        [folder / name / "bin/python", BENCHMARKS / f"peers/{script or f'with_{name}'}.py"]
        if name in PEERS
        else [sys.executable, BENCHMARKS / f"speed/{name}.py"]
    )
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        path = os.pathsep.join(filter(None, [str(BENCHMARKS), "" if name in PEERS else os.environ.get("PYTHONPATH")]))
        variables = {"HOME": home, "PYTHONPATH": path, "COMMAND_START": str(time.time())}
        variables |= {"XDG_CACHE_HOME": str(folder / "cache")}  # compiled code is kept from round to round
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        result = subprocess.run(
            [*isolated, *command, folder, *arguments], env=os.environ | variables, capture_output=True, text=True
        )
    if MARK not in result.stdout:
        sys.exit(f"{name} failed:\n{result.stderr[-3000:]}")
    figures = json.loads(result.stdout.rpartition(MARK)[2].partition("\n")[0])
    print(name, *arguments, {work: number(figure) for work, figure in figures.items()}, file=sys.stderr, flush=True)
    return figures


def number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def with_range(values: list[float]) -> str:
    """The median, and the range in brackets."""
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"
