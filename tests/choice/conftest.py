import pytest

from fastattn.backends import cards, choice
from fastattn.core import eager
from tests.choice.stand_ins import INTERPRETER, forget
from tests.targets.triton import activate


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTATTN_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


@pytest.fixture
def interpreted_card(monkeypatch):
    """CPU tensors count as being on a card, whose only kernels are Triton's, interpreted."""
    with activate(interpreted=True) as launches, eager.observed():
        monkeypatch.setattr(cards, "at", lambda device: INTERPRETER)
        monkeypatch.setattr(choice, "_MEANS_THE_CPU", ("cpu",))
        yield launches
