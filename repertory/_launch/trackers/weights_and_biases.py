"""The tracker `wandb`, for Weights & Biases."""

import os
import secrets
from pathlib import Path
from typing import Any

from protocol.formats.metrics import ROW_KEYS

# Left on, these would describe the tracker's own process and not the run, and upload what the user did not name.
QUIET = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}
# W&B's variable for an option is WANDB_ and the option's name, except for these.
VARIABLES = {"id": "WANDB_RUN_ID"}


def _unless_set(defaults: dict[str, Any]) -> dict[str, Any]:
    """Our defaults, less those that the user has set by W&B's variables, which an argument would override."""
    return {
        name: value
        for name, value in defaults.items()
        if not os.environ.get(VARIABLES.get(name, f"WANDB_{name.upper()}"))
    }


class WeightsAndBiases:
    """Logs each value as KIND/NAME, against environment steps. `options` are passed to `wandb.init`."""

    def __init__(self, run: Path, settings: dict[str, Any], **options: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read on import
        import wandb

        id_file = run / "wandb-id"  # so that a resumed run continues the same curves
        run_id = options.get("id") or os.environ.get(VARIABLES["id"])
        if run_id or not id_file.exists():
            id_file.write_text(run_id or secrets.token_hex(6))
        defaults = {
            "dir": run,
            "name": run.name,
            "id": id_file.read_text().strip(),
            "resume": "allow",
            "project": "repertory",
        }
        options = _unless_set(defaults) | options | {"settings": _unless_set(QUIET) | options.get("settings", {})}
        self._run = wandb.init(**options)
        self._run.config.update(settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="env_steps" if self._plays(settings) else "updates")

    @staticmethod
    def _plays(settings: dict[str, Any]) -> bool:
        return bool(settings["actors"]["count"] or not settings["replay"]["dataset"])

    def log(self, row: dict[str, Any]) -> None:
        prefix = f"{row['kind']}/{row['task']}" if "task" in row else row["kind"]
        values = {f"{prefix}/{name}": value for name, value in row.items() if name not in ROW_KEYS}
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        axes = {name: row[name] for name in ("env_steps", "seconds") if name in row}  # a match has no env_steps
        self._run.log(numbers | axes | {"updates": row["step"]})

    def close(self, status: dict[str, Any]) -> None:
        self._run.summary.update({"state": status["state"], "reason": status["reason"]})
        self._run.finish(exit_code=int(status["state"] == "failed"))
