"""The model that a new run starts with: one made from a preset, or a pretrained one."""

import dataclasses

import torch

from fastattn.models import vocabulary
from fastattn.models.config import GenerationConfig, TransformerConfig
from fastattn.models.io import pretrained
from fastattn.models.model import Transformer
from fastattn.models.text_model import TextModel, check_lines
from fastattn.models.training.data import ParallelText
from fastattn.models.training.processes import Processes
from fastattn.models.training.settings import PRESETS, TrainingSettings


def initial_model(
    text: ParallelText, settings: TrainingSettings, processes: Processes
) -> TextModel:
    if settings.start_from is None:
        found = _from_scratch(text, settings, processes)
    else:
        stored = pretrained.read(settings.start_from)
        # The new targets may hold tokens that the old ones did not.
        config = dataclasses.replace(_with_dropout(stored.config, settings), target_vocab_size=None)
        # The stored tasks' lengths and searches suit the text that it was first trained on.
        stored = stored._replace(config=config, tasks={})
        found = TextModel.from_stored(stored, processes.device, torch.float32)
    if settings.prefix is not None:
        found.model.generation_config = found.model.generation_config.updated(
            prefix=settings.prefix
        )
    return found


def _from_scratch(
    text: ParallelText, settings: TrainingSettings, processes: Processes
) -> TextModel:
    assert settings.preset is not None
    assert settings.vocab_size is not None
    config = _with_dropout(PRESETS[settings.preset].config, settings)
    check_lines(text.sources, text.source_name, config)
    check_lines(text.targets, text.target_name, config)
    learned = None
    if processes.rank == 0:
        learned = vocabulary.learn(text.sources, text.targets, settings.vocab_size)
    description, target_tokens = processes.broadcast(learned)
    subwords = vocabulary.Vocabulary(description)
    torch.manual_seed(settings.seed)
    model = Transformer(
        dataclasses.replace(config, vocab_size=len(subwords), target_vocab_size=target_tokens)
    )
    model.generation_config = GenerationConfig(beams=5)
    return TextModel(model.to(processes.device), subwords)


def _with_dropout(config: TransformerConfig, settings: TrainingSettings) -> TransformerConfig:
    if settings.dropout is None:
        return config
    return dataclasses.replace(config, dropout=settings.dropout)
