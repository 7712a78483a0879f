"""Compares a loaded model with transformers' own."""

import torch
import transformers

from fastattn.models import TextModel


def assert_same_logits(ours, theirs, source, mask, target):
    """Ours may be twice as far from transformers in fp64 as transformers in fp32 is."""
    with torch.no_grad():
        found = ours(source, target, mask)
        plain = theirs(source, mask, decoder_input_ids=target).logits
        exact = theirs.double()(source, mask, decoder_input_ids=target).logits
    theirs.float()
    rounding = 8 * torch.finfo(torch.float32).eps * exact.abs().max()
    assert (found - exact).abs().max() <= 2 * (plain - exact).abs().max() + rounding


def assert_same_tokens(ours, theirs, source, mask, **options):
    sources = [ids[valid.bool()].tolist() for ids, valid in zip(source, mask, strict=True)]
    renamed = {{"beams": "num_beams"}.get(name, name): value for name, value in options.items()}
    expected = theirs.generate(source, attention_mask=mask, **renamed)[:, 1:].tolist()
    end = ours.config.end_id
    expected = [ids[: ids.index(end) + 1] if end in ids else ids for ids in expected]
    assert ours.generate(sources, batch_size=4, **options) == expected
    return expected


def assert_same_model(name, lines, searches):
    ours = TextModel.from_pretrained(name)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert list(ours.encode(lines, "lines").values()) == tokenizer(lines).input_ids
    batch = tokenizer(lines, padding=True, return_tensors="pt")
    source, mask = batch.input_ids, batch.attention_mask
    for options in searches:
        outputs = assert_same_tokens(ours.model, theirs, source, mask, **options)
        texts = [text.strip() for text in tokenizer.batch_decode(outputs, skip_special_tokens=True)]
        assert [ours.decode(ids) for ids in outputs] == texts
    shortest = min(map(len, outputs))
    target = torch.tensor([[ours.model.config.start_id, *ids[:shortest]] for ids in outputs])
    assert_same_logits(ours.model, theirs, source, mask, target)
