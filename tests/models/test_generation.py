import itertools
import math
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastattn
from fastattn.backends import cpu
from fastattn.models import GenerationConfig
from fastattn.models.generation import prefix_tree, selection
from fastattn.models.generation.decoding import IncrementalDecoder
from fastattn.models.generation.prefix_tree import Hypothesis
from tests.models.toys import model_options, source_lists, tiny_model


def uncached(model, source, history):
    return model(torch.tensor([source]), torch.tensor([history]))[0]


@pytest.fixture(autouse=True, scope="module")
def a_cache_that_must_grow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_tree, "_FIRST_CAPACITY", 2)
        yield


@given(model_options, source_lists, st.data())
@torch.no_grad()
def test_cached_decoding_equals_uncached(options, sources, data):
    """Between the steps, hypotheses are repeated, swapped and dropped, and new sentences begin."""
    model = tiny_model(**options).double()
    decoding, hypotheses, waiting = (
        IncrementalDecoder(model, sources, batch_size=4),
        [],
        list(range(len(sources))),
    )
    for _ in range(6):
        if waiting and (not hypotheses or data.draw(st.booleans())):
            hypotheses.append(Hypothesis(waiting.pop(0), [0]))
        for hypothesis, logits in zip(hypotheses, decoding.step(hypotheses), strict=True):
            expected = uncached(model, sources[hypothesis.sentence], hypothesis.history)[-1]
            torch.testing.assert_close(logits, expected.float())
        rows = data.draw(st.lists(st.integers(0, len(hypotheses) - 1), min_size=1, max_size=4))
        hypotheses = [
            Hypothesis(
                hypotheses[row].sentence,
                [*hypotheses[row].history, data.draw(st.integers(0, 22))],
                row,
            )
            for row in sorted(rows, key=lambda row: hypotheses[row].sentence)
        ]


@given(source_lists, st.sampled_from([{}, {"beams": 3}, {"sample": True, "seed": 5}]))
def test_batching_changes_nothing(sources, options):
    model = tiny_model(tie_embeddings=False, target_vocab_size=6).double()
    together = model.generate(sources, max_new_tokens=6, **options)
    for size in (1, 2):
        assert together == model.generate(sources, max_new_tokens=6, batch_size=size, **options)
    assert all(1 not in out[:-1] and (out[-1] == 1 or len(out) == 6) for out in together)


def test_long_and_short_sources_come_back_in_their_order():
    model, finished = tiny_model(tie_embeddings=False, max_length=600), []
    sources = [[3, 4], [5] * 600, [6] * 70, [7], [8] * 520]
    outputs = model.generate(sources, max_new_tokens=3, batch_size=2, progress=finished.append)
    assert outputs == [model.generate([source], max_new_tokens=3)[0] for source in sources]
    assert len({tuple(output) for output in outputs}) > 2
    assert sum(finished) == 5


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 3.0])
def test_a_beam_wide_enough_finds_the_best_sequence(length_penalty):
    model, source = tiny_model(tie_embeddings=False, target_vocab_size=3), [5, 9, 4]

    def score(output):
        chances = uncached(model, source, [0, *output[:-1]]).log_softmax(1)
        return chances[range(len(output)), output].sum() / len(output) ** length_penalty

    outputs = [[*start, 1] for n in range(4) for start in itertools.product([0, 2], repeat=n)]
    outputs += [list(cut) for cut in itertools.product([0, 2], repeat=4)]
    found = model.generate([source], beams=40, max_new_tokens=4, length_penalty=length_penalty)
    assert found == [max(outputs, key=score)]


@pytest.mark.parametrize("search", [{}, {"beams": 3}, {"sample": True}])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_constraints_hold(search, size):
    lengths = {"min_new_tokens": 10, "max_new_tokens": 12, "force_end": True}
    outputs = tiny_model().generate(
        [[4, 5], [6]], no_repeat_ngram=size, first_id=7, **lengths, **search
    )
    for output in outputs:
        assert (output[0], output[-1]) == (7, 1)
        assert len(output) in (11, 12)
        grams = [tuple(output[i : i + size]) for i in range(len(output) - size + 1)]
        assert len(set(grams)) == len(grams)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 0, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 0, 16, 4, 9]),
        ({"top_k": 2}, [0, 0, 4, 0, 3]),
        ({"top_k": 99}, [1, 0, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 0, 4, 2, 3]),
        ({"top_p": 0.0}, [0, 0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0, 4, 0, 3]),
    ],
)
def test_sampling_follows_the_distribution(options, weights):
    logits = torch.tensor([1.0, 0, 4, 2, 3]).log().expand(1000, -1)
    evenly = [i / 1000 for i in range(1000)]
    counts = Counter(selection.sample(logits, evenly, GenerationConfig(**options))[:, 0].tolist())
    for token, weight in enumerate(weights):
        assert counts[token] == pytest.approx(1000 * weight / sum(weights), abs=2 * bool(weight))


def test_a_seed_repeats_samples_and_leaves_torchs_generator_alone():
    model, sources = tiny_model(), [[4, 5]] * 3

    def draw(**options):
        return model.generate(sources, temperature=3.0, max_new_tokens=6, **options)

    state = torch.get_rng_state()
    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    assert len({tuple(output) for output in draw(seed=1)}) == 3
    assert torch.equal(state, torch.get_rng_state())
    assert draw() != draw()


@given(st.integers(1, 9000), st.integers(1, 6))
def test_best_is_topk(columns, count):
    scores = torch.randn(3, columns)
    scores[0, -1], scores[1, : columns // 2] = 9, -math.inf
    values, places = selection.best(scores, count)
    assert torch.equal(values, scores.topk(min(count, columns)).values)
    assert torch.equal(scores.gather(1, places), values)


def test_generation_is_free_of_dropout_and_restores_the_mode():
    model = tiny_model(dropout=0.5, attention_dropout=0.5, tie_embeddings=False)
    expected = model.generate([[4, 5]], max_new_tokens=8)
    model.decoder.train()
    assert model.generate([[4, 5]], max_new_tokens=8) == expected
    assert (model.encoder.training, model.decoder.layers[0].training) == (False, True)


def test_an_option_chooses_its_method_of_search():
    sampling = GenerationConfig(beams=4).updated(top_p=0.9)
    assert (sampling.sample, sampling.beams) == (True, 1)
    assert not sampling.updated(beams=2).sample
    with pytest.raises(ValueError, match="cannot be combined"):
        sampling.updated(beams=2, temperature=0.5)


@pytest.mark.parametrize("beams", [1, 2])
def test_logits_of_nan_are_an_error(beams):
    model = tiny_model(output_bias=True)
    model.output_bias.data[3] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        model.generate([[4]], beams=beams)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([[3], []], r"sources\[1\] is empty"),
        ([[3] * 65], "has 65 tokens, but the model takes 64"),
        ([[-1]], "from 0 to 22"),
        (torch.ones(1, 2, dtype=torch.long), "without padding"),
    ],
)
def test_bad_sources_are_refused(sources, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tiny_model().generate(sources)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "gated": True, "positions": "relative"}]
)
def test_steps_run_fused_and_choose_what_the_modules_do(options, beams):
    model, sources = tiny_model(**options), [[4, 5, 6], [7], [8, 9], [3] * 5]
    settings = {"beams": beams, "max_new_tokens": 6, "batch_size": 3}
    with mock.patch.object(cpu, "run_layer", wraps=cpu.run_layer) as in_one_call:
        found = model.generate(sources, **settings)
    assert in_one_call.called
    with fastattn.report() as report:
        assert model.generate(sources, **settings) == found
    assert {layer.why_not for layer in report.layers} == {None}
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert model.generate(sources, **settings) == found


@given(source_lists, st.sampled_from([{}, {"temperature": 2.0, "seed": 3}]))
def test_a_stream_gives_generates_tokens_and_leaves_no_mode_in_force(sources, options):
    model, found = tiny_model(tie_embeddings=False, target_vocab_size=6, dropout=0.5).train(), []
    for token in model.stream(sources[0], max_new_tokens=6, **options):
        assert torch.is_grad_enabled()
        assert all(module.training for module in model.modules())
        found.append(token)
    assert [found] == model.generate(sources[:1], max_new_tokens=6, **options)


def test_a_stream_computes_one_step_for_each_token():
    model, steps = tiny_model(), []
    model.generation_config = GenerationConfig(beams=3, min_new_tokens=9)
    model.decoder.layers[0].register_forward_hook(lambda *_: steps.append(1))
    assert len(list(itertools.islice(model.stream([4]), 2))) == len(steps) == 2
    with pytest.raises(ValueError, match="cannot stream"):
        model.stream([4], beams=2)


@given(source_lists, st.integers(1, 4))
def test_the_best_outputs_come_in_order_with_their_log_probabilities(sources, n):
    model = tiny_model(tie_embeddings=False, target_vocab_size=6).double()
    ranked = model.n_best(sources, n, max_new_tokens=5)
    assert [best[0].output for best in ranked] == model.generate(sources, beams=n, max_new_tokens=5)
    for source, best in zip(sources, ranked, strict=True):
        assert len({tuple(each.output) for each in best}) == n
        assert best == sorted(best, key=lambda each: -each.score)
        for each in best:
            logits = uncached(model, source, [0, *each.output[:-1]])
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(each.output))
            assert each.score == pytest.approx(-loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "no setting num_beams: use beams$"),
        ({"max_length": 2}, "use max_new_tokens$"),
        ({"bems": 2}, "use one of task, max_new_tokens, .*beams"),
        ({"task": "summarization"}, "stores no tasks"),
        ({"last_id": 23}, "last_id must be from 0 to 22"),
        ({"prefix": "caf\udce9"}, "not UTF-8"),
    ],
)
def test_a_wrong_keyword_is_told_ours(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tiny_model().generate([[4]], **options)


def test_the_cache_holds_a_shared_past_once_and_reuses_dead_nodes():
    decoder = IncrementalDecoder(tiny_model().requires_grad_(False), [[4]], batch_size=1)
    beams = [Hypothesis(0, [0])]
    for length in range(1, 30):
        decoder.step(beams)
        assert decoder._cache._step.keys == length - 1 + len(beams)
        beams = [Hypothesis(0, [*beams[-1].history, i], len(beams) - 1) for i in range(4)]
