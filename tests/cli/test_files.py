import contextlib
import io
import os
import resource
import stat
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from fastattn import files
from fastattn.bench.results import BenchReport
from fastattn.cli import main, options


@contextlib.contextmanager
def disk_full_after(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: files.write_whole(path, b"x" * 100),
        lambda path: files.write_whole(path, b"x" * 100_000),
        lambda path: files.save_figure(Figure(), path),
        lambda path: BenchReport("cpu", {}).save(path),
    ],
    ids=["small", "large", "figure", "report"],
)
def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path, write):
    path = tmp_path / "out.png"
    path.write_text("precious")
    with pytest.raises(OSError, match="File too large") as caught, disk_full_after(10):
        write(path)
    assert caught.value.filename == str(path)
    assert path.read_text() == "precious"
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_appears_only_when_its_block_ends(tmp_path):
    with contextlib.suppress(KeyboardInterrupt), files.whole_file(tmp_path / "out") as write:
        write(b"half")
        assert list(tmp_path.iterdir()) == list(tmp_path.glob(files.PARTIAL_FILES))
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_links_and_permissions_are_kept(tmp_path):
    real, link = tmp_path / ("long" * 63), tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    files.write_whole(link, b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_and_a_descriptor_are_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_whole(tmp_path / "pipe", b"through")
        assert reader.read() == b"through"
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"old ")
        files.write_whole(f"/dev/fd/{log.fileno()}", b"new")
    assert (tmp_path / "log").read_bytes() == b"old new"


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_short_write_to_standard_output_is_a_failure(tmp_path, monkeypatch, buffering):
    errors = io.StringIO()
    with (tmp_path / "out").open("wb", buffering=buffering) as file:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(file, write_through=True))
        with contextlib.redirect_stderr(errors), disk_full_after(10):
            status = main(["bench", "--list"])
    assert (status, errors.getvalue()) == (1, "fastattn: standard output: File too large\n")


def test_no_output_replaces_an_input_another_output_or_a_model(tmp_path):
    for name in ("text", "config.json", "model.safetensors"):
        (tmp_path / name).touch()
    (tmp_path / "alias").symlink_to(tmp_path / "text")
    (tmp_path / "maps.png").symlink_to(tmp_path / "model.safetensors")
    for names, message in [
        (["alias"], "overwrite the input"),
        (["new.png", "new.png"], "two outputs"),
        (["config.json"], "a model's file"),
        (["maps.png"], "a model's file"),
        (["generation_config.json"], "a model's file"),
    ]:
        with pytest.raises(ValueError, match=message):
            options.check_outputs([tmp_path / name for name in names], [tmp_path / "text"])
    options.check_outputs([tmp_path / "results.json", Path(os.devnull)], [Path(os.devnull)])
