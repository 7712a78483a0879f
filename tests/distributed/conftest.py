import pytest

from tests.distributed.world import World


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    world = World(4, tmp_path_factory.mktemp("world"), timeout_seconds=60)
    yield world
    world.close()
