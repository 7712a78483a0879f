from unittest import mock

import pytest

from fastattn.dropin.unpad import chunks


@pytest.fixture(autouse=True)
def _pack_even_tiny_models():
    with mock.patch.object(chunks, "_COST_OF_PACKING", 1):
        yield
