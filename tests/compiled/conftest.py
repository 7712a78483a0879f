import pytest

from tests.compiled.card import Card


@pytest.fixture
def card(arch):
    """The test must launch a kernel on it."""
    card = Card(arch)
    with card.in_use():
        yield card
    assert card.kernels
