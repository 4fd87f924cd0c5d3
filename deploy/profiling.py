"""`--profile`: where a role's steps spend their time."""

import cProfile
import io
import marshal
import pstats
from pathlib import Path

from protocol.process.role import Role

LINES = 40  # functions listed in each table of the text report


class Profiled:
    """Wraps a role, and runs its steps under cProfile if `enabled`."""

    def __init__(self, role: Role, enabled: bool) -> None:
        self.role = role
        self._profile = cProfile.Profile() if enabled else None

    def step(self, wait: float) -> bool:
        return self._profile.runcall(self.role.step, wait) if self._profile else self.role.step(wait)

    def close(self) -> dict[str, bytes]:
        """Close the role. Returns the profile's file contents by suffix, as the run folder may be on another host."""
        self.role.close()
        if not (self._profile and self._profile.getstats()):
            return {}
        text = io.StringIO()
        statistics = pstats.Stats(self._profile, stream=text)
        for order in ("tottime", "cumulative"):
            statistics.sort_stats(order).print_stats(LINES)
        return {"txt": text.getvalue().encode(), "prof": marshal.dumps(vars(statistics)["stats"])}


def save_profile(folder: Path, name: str, files: dict[str, bytes]) -> None:
    for suffix, data in files.items():
        (folder / "profiles").mkdir(exist_ok=True)
        (folder / "profiles" / f"{name}.{suffix}").write_bytes(data)
