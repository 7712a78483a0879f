import pytest

from tests.dropin.support import watch_kernels


@pytest.fixture
def kernels():
    with watch_kernels() as spy:
        yield spy
