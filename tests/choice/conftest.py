import pytest

from fastattn.backends import cards, choice
from fastattn.core import eager
from tests.choice.stand_ins import INTERPRETER, forget
from tests.targets.triton import INTERPRETED, activate, require_triton


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTATTN_CACHE_DIR", str(tmp_path / "cache"))
    forget()
    yield tmp_path / "cache"
    forget()


@pytest.fixture
def card(monkeypatch):
    """CPU tensors count as being on a card, whose only back end is Triton."""
    require_triton()
    if not INTERPRETED:
        pytest.skip("a real GPU is in the way")
    monkeypatch.setattr(cards, "at", lambda device: INTERPRETER)
    monkeypatch.setattr(choice, "_MEANS_THE_CPU", ("cpu",))
    with eager.observed():
        yield


@pytest.fixture
def interpreted_card(card):
    """Its kernels run in Triton's interpreter. Gives the count of their launches."""
    with activate(interpreted=True) as launches:
        yield launches
