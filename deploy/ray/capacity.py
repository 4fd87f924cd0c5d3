"""What a Ray cluster offers in all, for deciding how many runs it holds at once."""

from typing import NamedTuple

from deploy.ray.setup import joined_ray


class Offered(NamedTuple):
    cores: int
    gpus: int


def cluster_offers(address: str) -> Offered:
    with joined_ray(address) as ray:
        resources = ray.cluster_resources()
    return Offered(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))
