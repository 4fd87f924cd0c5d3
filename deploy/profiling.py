"""`--profile`: where a role's steps spend their time."""

import cProfile
import io
import marshal
import pstats
from pathlib import Path

from protocol.role import Role

LINES = 40


class Profiled:
    """A role whose steps are profiled, if that is `wanted`."""

    def __init__(self, role: Role, wanted: bool) -> None:
        self.role = role
        self._profile = cProfile.Profile() if wanted else None

    def step(self, wait: float) -> bool:
        return self._profile.runcall(self.role.step, wait) if self._profile else self.role.step(wait)

    def close(self) -> dict[str, bytes]:
        """Returns the profile's files by their suffixes, since the run's folder may be on another host."""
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
