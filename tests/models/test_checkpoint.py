import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings

from fastattn.models import GenerationConfig, TextModel, Transformer
from fastattn.models.io import checkpoint
from fastattn.models.training import runs
from tests.models.toys import (
    VERSION_1,
    made_up_text,
    model_options,
    same_weights,
    tiny_model,
    translation,
)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


def test_a_checkpoint_of_version_1_still_translates():
    lines = ["red cat sees dog", "bird", "green dog hears"]
    assert TextModel.from_pretrained(VERSION_1).generate(lines) == list(map(translation, lines))


def test_a_checkpoint_of_version_1_still_resumes(stored):
    before, seen = checkpoint.read(stored).training, []
    steps = before["position"]["step"] + 1
    text, validation = made_up_text(2000), made_up_text(10, seed=1)
    assert runs.train(text, validation, stored, resume=True, steps=steps, report=seen.append)
    assert [status.position.step for status in seen] == [steps]
    assert seen[0].validation_loss == pytest.approx(before["validations"][-1]["loss"], abs=1e-3)


def test_a_model_that_the_first_release_pickled_whole_still_translates():
    script = """if True:
        import sys, torch
        model = torch.load(sys.argv[1], weights_only=False)
        assert model.generate(["red cat sees dog"]) == ["wufa okul miko r\\xf6lo"]
    """
    # A new process, in which the pickle alone imports fastattn.
    subprocess.run([sys.executable, "-c", script, VERSION_1.with_name("pickled_v1.pt")], check=True)


@settings(max_examples=10)
@given(model_options)
def test_a_model_comes_back_as_it_was(tmp_path_factory, options):
    model, folder = tiny_model(**options), tmp_path_factory.mktemp("model")
    model.generation_config = GenerationConfig(beams=3, prefix="übersetze: ")
    model.save(folder)
    loaded = Transformer.from_pretrained(folder)
    assert (loaded.config, loaded.generation_config) == (model.config, model.generation_config)
    assert same_weights(loaded, model)
    assert loaded.encoder.embedding.weight is loaded.decoder.embedding.weight
    assert {path.suffix for path in folder.glob("[!.]*")} == {".json", ".safetensors"}


def test_saving_overwrites_only_when_told_and_only_its_own_files(tmp_path):
    first, second = tiny_model(), tiny_model(gated=True)
    (tmp_path / "weights-notes.json").write_text("mine")
    first.save(tmp_path)
    with pytest.raises(FileExistsError, match="already holds a model"):
        second.save(tmp_path)
    assert same_weights(Transformer.from_pretrained(tmp_path), first)
    second.save(tmp_path, overwrite=True)
    assert same_weights(Transformer.from_pretrained(tmp_path), second)
    assert len(list(tmp_path.glob("*.safetensors"))) == 1
    assert (tmp_path / "weights-notes.json").read_text() == "mine"


def test_two_writers_cannot_share_a_folder(tmp_path):
    with checkpoint.locked(tmp_path), pytest.raises(FileExistsError, match="another process"):
        tiny_model().save(tmp_path)


def test_a_save_cut_off_at_any_point_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    old, new, outcomes = tiny_model(), tiny_model(gated=True), []
    for allowed in itertools.count():
        old.save(tmp_path, overwrite=True)
        calls = itertools.count()

        def failing(function, calls=calls, allowed=allowed):
            def wrapper(*args, **options):
                if next(calls) == allowed:
                    raise KeyboardInterrupt
                return function(*args, **options)

            return wrapper

        with monkeypatch.context() as patch:
            for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "unlink")):
                patch.setattr(owner, name, failing(getattr(owner, name)))
            try:
                checkpoint.write(tmp_path, new.to_stored())
                break
            except KeyboardInterrupt:
                loaded = Transformer.from_pretrained(tmp_path)
        outcomes.append(loaded.config.gated)
        assert same_weights(loaded, new if loaded.config.gated else old)
    assert set(outcomes) == {False, True}


def test_a_reader_overtaken_by_a_save_gets_the_new_checkpoint(tmp_path, monkeypatch):
    tiny_model().save(tmp_path)
    manifests = [checkpoint.read_json(tmp_path / checkpoint.MANIFEST)]
    tiny_model(gated=True).save(tmp_path, overwrite=True)
    read = checkpoint.read_json
    monkeypatch.setattr(
        checkpoint, "read_json", lambda p: manifests.pop() if manifests else read(p)
    )
    assert Transformer.from_pretrained(tmp_path).config.gated


@pytest.mark.parametrize("role", ["checkpoint", "weights", "tokenizer", "optimizer"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied", "removed"])
def test_a_damaged_file_is_named(stored, role, damage):
    (path,) = stored.glob(f"{role}*")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x80 * (damage == "flipped")
    path.write_bytes(content[: {"cut": -20, "emptied": 0}.get(damage)])
    if damage == "removed":
        path.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=path.name):
        checkpoint.read(stored, with_optimizer=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "format version 2.*upgrade fastattn"),
        (lambda m: m.pop("files"), "'files' is missing"),
        (lambda m: m["config"].update(width="wide"), "width must be an integer"),
        (lambda m: m["config"].update(encoder_layers=2), "does not fit its weights"),
        (lambda m: m["config"].update(encoder_layers=4096), "encoder_layers is 4096"),
        (lambda m: m["config"].update(width=2**27, head_dim=8), "width is 134217728"),
        (lambda m: m["config"].update(relative_max_distance=2**30), "must be from 9 to 268435456"),
        (lambda m: m["config"].update(dropout=10**400), "too large"),
        (lambda m: m["files"]["weights"].update(name="../other"), "not the name of a checkpoint's"),
    ],
)
def test_a_wrong_manifest_is_named(stored, change, message):
    path = stored / checkpoint.MANIFEST
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=rf"checkpoint\.json.*{message}"):
        Transformer.from_pretrained(stored, dtype=torch.float64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t["position"].update(batch=99), "batch must be from 0 to"),
        (lambda t: t["position"].update(epoch=-1), "epoch must be from 0"),
        (lambda t: t["position"].update(seconds="long"), "seconds must be a number"),
        (lambda t: t["settings"].update(optimizer="adamw"), "not that of the optimiser"),
        (lambda t: t.update(validations=3), "not iterable"),
    ],
)
def test_a_wrong_training_state_is_named(stored, change, message):
    path = stored / checkpoint.MANIFEST
    manifest = json.loads(path.read_text())
    change(manifest["training"])
    path.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=rf"checkpoint\.json.*{message}"):
        runs.train(made_up_text(2000), made_up_text(10), stored, resume=True, steps=10**6)


def test_a_first_save_cut_off_at_any_point_can_be_loaded_or_made_again(tmp_path, monkeypatch):
    model, replace, moments = tiny_model(), Path.replace, []

    def with_snapshots(path, target):
        moments.append(shutil.copytree(tmp_path / "run", tmp_path / f"{len(moments)}"))
        replace(path, target)
        moments.append(shutil.copytree(tmp_path / "run", tmp_path / f"{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", with_snapshots)
        tiny_model(gated=True).save(tmp_path / "run")
    assert Transformer.from_pretrained(moments.pop()).config.gated
    for folder in moments:
        model.save(folder)
        assert same_weights(Transformer.from_pretrained(folder), model)
        assert len({path.name for path in folder.iterdir()} - {".lock"}) == 2


def test_the_parts_of_a_model_that_lost_its_manifest_are_kept(stored):
    (stored / checkpoint.MANIFEST).unlink()
    with pytest.raises(FileExistsError, match=r"checkpoint\.json is missing"):
        tiny_model().save(stored)
