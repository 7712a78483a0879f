import copy
import string

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer

import fastattn
from tests.hf.common import assert_agree
from tests.unpad.common import tokens_seen, twins

TEXTS = ["a b c d e f g h i j", "k", "l m n o", "p q"]
REAL_TOKENS = 17 + 2 * len(TEXTS)


def saved(folder, auto, **settings):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}).save_pretrained(folder)
    twins("bert", auto, **settings)[0].save_pretrained(folder)
    return str(folder)


def test_encode(tmp_path):
    stock = SentenceTransformer(saved(tmp_path, "AutoModel"), device="cpu")
    ours = fastattn.patch(copy.deepcopy(stock), unpad=True)
    with tokens_seen() as counts:
        found = ours.encode(TEXTS, convert_to_tensor=True)
    assert set(counts) == {REAL_TOKENS}
    assert_agree(found, stock.encode(TEXTS, convert_to_tensor=True))


def test_predict(tmp_path):
    folder = saved(tmp_path, "AutoModelForSequenceClassification", num_labels=1)
    stock = CrossEncoder(folder, device="cpu", activation_fn=torch.nn.Identity())
    ours = fastattn.patch(copy.deepcopy(stock), unpad=True)
    pairs = [("x y", text) for text in TEXTS]
    with tokens_seen() as counts:
        found = ours.predict(pairs, convert_to_tensor=True)
    assert set(counts) == {REAL_TOKENS + 3 * len(TEXTS)}
    assert_agree(found, stock.predict(pairs, convert_to_tensor=True))


def test_colberts_query_expansion_is_refused_or_runs_padded(tmp_path):
    stock = MultiVectorEncoder(saved(tmp_path, "AutoModel"), device="cpu")
    ours = fastattn.patch(copy.deepcopy(stock), unpad=True)
    for model in (stock, ours):
        model[0].query_expansion = {"strategy": "fixed", "length": 16}
    with pytest.warns(match="query expansion"):
        torch.testing.assert_close(ours.encode_query(TEXTS), stock.encode_query(TEXTS))
    with pytest.raises(ValueError, match="cannot unpad Transformer: its query expansion"):
        fastattn.patch(stock, unpad=True)


@pytest.mark.hub
@pytest.mark.full
def test_a_pretrained_model_on_several_chunks():
    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    ours = fastattn.patch(copy.deepcopy(stock), unpad=True)
    texts = ["A dog runs after a red ball. " * count for count in range(1, 31)]
    assert_agree(*(model.encode(texts, convert_to_tensor=True) for model in (ours, stock)))
