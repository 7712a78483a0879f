"""Tiny models, and a made-up language to train them on."""

import random
from pathlib import Path

import torch
from hypothesis import strategies as st

from fastattn.models import Transformer, TransformerConfig, config
from fastattn.models.training.data import ParallelText

# Written by the first release, from `made_up_text`. Never write it again: it proves that
# checkpoints of format version 1 still open.
VERSION_1 = Path(__file__).parent / "checkpoint_v1"

WORDS = {
    "red": "rölo",
    "green": "grünu",
    "blue": "blavi",
    "cat": "miko",
    "dog": "wufa",
    "bird": "pipße",
    "sees": "okul",
    "hears": "aurim",
}


def translation(line):
    """Word by word, and backwards."""
    return " ".join(WORDS[word] for word in reversed(line.split()))


def made_up_text(count, seed=0):
    generator = random.Random(seed)
    sources = [
        " ".join(generator.sample(list(WORDS), generator.randint(1, 4))) for _ in range(count)
    ]
    return ParallelText("sources", "targets", sources, [translation(line) for line in sources])


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return str(path)


def train_command(folder, *more, count=200):
    """Writes the text into `folder`, and gives the arguments that train into `folder`/run."""
    arguments = ["train", "--out", str(folder / "run"), "--device", "cpu"]
    for side, text in (("", made_up_text(count)), ("valid-", made_up_text(10, seed=1))):
        arguments += [f"--{side}source", write_lines(folder / f"{side}source", text.sources)]
        arguments += [f"--{side}target", write_lines(folder / f"{side}target", text.targets)]
    return [*arguments, *map(str, more)]


def tiny_model(**options):
    sizes = {"vocab_size": 23, "width": 16, "heads": 4, "feed_forward": 24, "max_length": 64}
    depth = {"encoder_layers": 2, "decoder_layers": 2}
    torch.manual_seed(0)
    model = Transformer(TransformerConfig(**(sizes | depth | options)))
    # Norms of all ones and biases of all zeros would hide mix-ups.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


model_options = st.fixed_dictionaries(
    {
        "positions": st.sampled_from(config.POSITIONS),
        "activation": st.sampled_from(config.ACTIVATIONS),
        "norm": st.sampled_from(config.NORMS),
        "kv_heads": st.sampled_from([None, 1, 2]),
        "head_dim": st.sampled_from([None, 7]),
        "target_vocab_size": st.sampled_from([None, 15]),
        "relative_buckets": st.just(4),
        "relative_max_distance": st.just(3),
    }
    | dict.fromkeys(
        [
            "gated",
            "bias",
            "norm_first",
            "tie_embeddings",
            "scale_embeddings",
            "embedding_norm",
            "scale_output",
            "output_bias",
        ],
        st.booleans(),
    )
)
source_lists = st.lists(
    st.lists(st.integers(2, 22), min_size=1, max_size=9), min_size=1, max_size=4
)
