"""Too large for the suite: run `pytest tests/models/check_bart.py`. It needs 8 GB of memory."""

import pytest

from tests.models.against_transformers import assert_same_model

ARTICLES = [
    "The town's only footbridge closed on Monday after inspectors found cracks in two of its "
    "piers. A ferry will carry pupils across the river until repairs end in the spring. The "
    "council expects the work to cost two million, and has asked the region to pay half.",
    "A baker has sold her millionth loaf, forty years after she opened her shop by the harbour.",
]


@pytest.mark.hub
def test_bart_large_cnn_gives_transformers_logits_and_tokens():
    assert_same_model("facebook/bart-large-cnn", ARTICLES, [{"beams": 1}, {}])
