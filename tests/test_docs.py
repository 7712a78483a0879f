"""The manual's Python examples run, in order within a page, and its links lead somewhere."""

import doctest
import multiprocessing
import re
import runpy
from pathlib import Path

import pytest

import fastattn

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def processes():
    """Each page gets a process of its own, forked from one that has done the slow imports."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "transformers.modeling_utils", "matplotlib.figure"]
    )
    return context


def with_marks(page):
    downloads = any("SentenceTransformer(" in example for example in examples(page))
    return pytest.param(page, marks=[pytest.mark.hub] * downloads, id=name_of(page))


# No example may use what is deprecated. transformers charges the second warning to its own code.
STRICT = """\
import warnings
warnings.filterwarnings("error", category=FutureWarning, module="<run_path>")
warnings.filterwarnings("error", "`past_key_values`")
"""


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if examples(page)])
def test_the_examples_run(page, processes, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text("\n".join([STRICT, *examples(page)]), "utf-8")
    monkeypatch.chdir(tmp_path)
    process = processes.Process(target=runpy.run_path, args=(str(script),))
    process.start()
    process.join()
    assert process.exitcode == 0
    if page.parent.name == "gallery":
        drawn = {picture.name for picture in tmp_path.glob("*.png")}
        assert drawn == set(re.findall(r"\]\((.*\.png)\)", page.read_text("utf-8")))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_docstrings_examples_run():
    failed, attempted = doctest.testmod(fastattn.functional)
    assert attempted > failed == 0


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: fastattn\.(\w+)", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert set(fastattn.__all__) <= set(listed)
