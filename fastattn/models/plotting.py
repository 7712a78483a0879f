"""Heat maps of a model's attention, by layer and head."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastattn.functional import varlen_attention
from fastattn.inspection import attention_weights
from fastattn.models import extra
from fastattn.models.architecture.packing import pack
from fastattn.models.config import check_choice
from fastattn.models.generation.scheduler import evaluating
from fastattn.models.text_model import TextModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KINDS = ("cross", "encoder", "decoder")
MAX_TOKENS = 256  # more cannot be labelled legibly
_INCHES_A_TOKEN = 0.14
_MAX_SQUARE_INCHES = 10_000  # a hundred million pixels


class AttentionMaps(NamedTuple):
    kind: str
    weights: Tensor  # (layers, heads, queries, keys)
    queries: list[str]
    keys: list[str]


def attention_maps(
    text_model: TextModel, text: str, kind: str = "cross", **options: Any
) -> AttentionMaps:
    """The attention while the model produces its output for `text`, with generation's `options`."""
    check_choice("kind", kind, KINDS)
    model = text_model.model
    prefix = model.generation_settings(**options).prefix
    encoded = text_model.encode([text], "the text", prefix)
    if message := text_model.unknown_characters([text], encoded, "the text", prefix):
        warnings.warn(message, stacklevel=2)
    source = encoded.get(0)
    if source is None:
        raise ValueError("the text is blank")
    _check_size("the text", source)
    output = [model.config.end_id] if kind == "encoder" else model.generate([source], **options)[0]
    _check_size("the output", output)
    read = [model.config.start_id, *output[:-1]]

    calls = []

    def recording(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Any:
        shaping = {name: value for name, value in arguments.items() if "seqlen" not in name}
        calls.append(attention_weights(q.transpose(0, 1)[None], k.transpose(0, 1)[None], **shaping))
        return varlen_attention(q, k, v, **arguments)

    with evaluating(model):
        model.packed(pack([source], model.device), pack([read], model.device), recording)
    depth = model.config.encoder_layers
    # A decoder's row is named for the token that it produces, and its column for the one it read.
    layers, queries, keys = {
        "encoder": (calls[:depth], source, source),
        "decoder": (calls[depth::2], output, read),
        "cross": (calls[depth + 1 :: 2], output, source),
    }[kind]
    rows, columns = ([text_model.vocabulary.label(i) for i in ids] for ids in (queries, keys))
    return AttentionMaps(kind, torch.cat(layers).float().cpu(), rows, columns)


def draw(
    maps: AttentionMaps, layers: Sequence[int] | None = None, heads: Sequence[int] | None = None
) -> "Figure":
    """Draws a row of maps for each layer and a column for each head. Both count from 1."""
    with extra.required():
        from matplotlib.figure import Figure
    layers = _chosen("layer", layers, maps.weights.shape[0])
    heads = _chosen("head", heads, maps.weights.shape[1])
    width = len(heads) * (max(len(maps.keys), 8) * _INCHES_A_TOKEN + 0.2) + 2.2
    height = len(layers) * (max(len(maps.queries), 4) * _INCHES_A_TOKEN + 0.35) + 1.6
    if width * height > _MAX_SQUARE_INCHES:
        raise ValueError("the picture would be too large: choose fewer --layers or --heads")

    figure = Figure((width, height), layout="constrained")
    figure.suptitle(f"{maps.kind} attention")
    grid = figure.subplots(len(layers), len(heads), squeeze=False)
    # Tokens are the user's text, never mathtext or TeX.
    literal = {"fontsize": 7, "parse_math": False, "usetex": False}
    for row, layer in enumerate(layers):
        for column, head in enumerate(heads):
            axes, weights = grid[row, column], maps.weights[layer - 1, head - 1].numpy()
            image = axes.imshow(weights, vmin=0, vmax=1, aspect="auto", interpolation="nearest")
            axes.set_title(f"layer {layer}, head {head}", fontsize=8)
            keys = maps.keys if row == len(layers) - 1 else []
            queries = maps.queries if column == 0 else []
            axes.set_xticks(range(len(keys)), keys, rotation=90, **literal)
            axes.set_yticks(range(len(queries)), queries, **literal)
    figure.colorbar(image, ax=grid, label="weight", fraction=0.3 / width, pad=0.2 / width)
    return figure


def _check_size(name: str, ids: list[int]) -> None:
    if len(ids) > MAX_TOKENS:
        raise ValueError(f"{name} has {len(ids)} tokens, but a plot shows at most {MAX_TOKENS}")


def _chosen(name: str, numbers: Sequence[int] | None, count: int) -> Sequence[int]:
    for number in numbers or ():
        if not 1 <= number <= count:
            raise ValueError(f"there is no {name} {number}: they run from 1 to {count}")
    return numbers or range(1, count + 1)
