"""Models that are fed their own outputs."""

from contextlib import closing

import numpy as np
import pytest
from builders import decibels, normal, parse, run, weight
from language import CACHE, WIDTH, decoder, ids_of, lines, save_tokenizer, whole_line
from onnx import numpy_helper

from onnx_quant_prep import InputError, TargetNotMetError, quantize
from onnx_quant_prep.data.signature import input_specs
from onnx_quant_prep.data.sources import Preprocessing
from onnx_quant_prep.data.state import pair_state, read_samples
from onnx_quant_prep.progress import Progress


def recorded(model, data, state=None, batch_size=None, tokenizer=None):
    specs, names = input_specs(model.graph), [value.name for value in model.graph.output]
    options = {"labels": False, "preprocessing": Preprocessing(tokenizer)}
    samples = read_samples(data, specs, pair_state(state, specs, names), batch_size, **options)
    samples.record(
        lambda feed: dict(zip(names, run(model, **feed), strict=True)), names[:1], Progress(False)
    )
    return closing(samples)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_prompt_and_its_decode_steps_give_the_logits_of_the_line(merged, batch_size, tmp_path):
    model, texts, seen = decoder(merged), lines(10), []
    by_ids = {tuple(ids_of(line)[0]): line for line in texts}
    with recorded(model, texts, None, batch_size, save_tokenizer(tmp_path)) as samples:
        assert samples.held_out_count == 5
        for half in samples.search, samples.held_out:
            assert half.feeds[half.typical()]["input_ids"].shape == (batch_size or 1, 1)
            for steps in half.sequences():
                assert len(steps) >= 3
                ids = np.hstack([half.feeds[n]["input_ids"] for n in steps])
                logits = np.hstack([half.expected[n]["logits"] for n in steps])
                for row, real in enumerate(half.feeds[steps[-1]]["attention_mask"] == 1):
                    seen.append(by_ids[tuple(ids[row, real])])
                    expected = whole_line(model, seen[-1])
                    np.testing.assert_allclose(logits[row, real], expected, atol=1e-3)
    assert sorted(seen) == sorted(texts)


def test_padded_arrays_of_tokens_are_read_like_their_lines(tmp_path):
    texts = lines(6)
    ids = np.vstack([np.pad(ids_of(s), [(0, 0), (0, 14 - ids_of(s).size)]) for s in texts])
    found = []
    for data in texts, {"input_ids": ids, "attention_mask": ids > 0}:
        with recorded(decoder(), data, tokenizer=save_tokenizer(tmp_path)) as samples:
            found.append([feed["input_ids"].tolist() for feed in samples.held_out.feeds])
    assert found[0] == found[1]


@pytest.mark.quick
@pytest.mark.parametrize("merged", [False, True])
def test_a_language_model_keeps_its_tokens_on_new_lines(merged, tmp_path):
    model = decoder(merged)
    result = quantize(model, lines(96), tokenizer=save_tokenizer(tmp_path), min_agreement=0.9)
    tokens = [
        np.concatenate([whole_line(each, line).argmax(-1) for line in lines(30, seed=1)])
        for each in (model, result.model)
    ]
    assert np.mean(tokens[0] == tokens[1]) >= 0.9
    assert result.agreement["logits"] == pytest.approx(np.mean(tokens[0] == tokens[1]), abs=0.05)
    assert (list(result.sqnr), result.held_out_rows) == (["logits"], 48)
    assert " a token, " in str(result)


def loud_from(position, length):
    """Later positions have large values that no product reads, and that take a row's whole grid."""
    table = normal(length, WIDTH) / 4
    table[position:, 0] = 300
    model = decoder(position_table=table)
    for tensor in model.graph.initializer:
        if tensor.name in ("wq", "wk", "wv", "head_weight"):
            values = numpy_helper.to_array(tensor) * np.float32(np.arange(WIDTH) > 0)[:, None]
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


@pytest.mark.quick
@pytest.mark.parametrize(
    ("limit", "joined", "count", "tested"),
    [(1024, 1, 160, "1,024"), (600, 1, 160, "512"), (1500, 200, 32, "1,500")],
    ids=["short lines", "an unstated limit", "long lines"],
)
def test_a_language_model_meets_its_target_in_a_long_context(
    limit, joined, count, tested, tmp_path
):
    model = loud_from(limit * 3 // 4, limit)
    texts = [" ".join(lines(joined, seed)) for seed in range(count)]
    tokenizer = save_tokenizer(tmp_path, model_max_length=limit if joined > 1 else None)
    result = quantize(model, texts, tokenizer=tokenizer, min_agreement=0.85)
    text = " ".join(" ".join(lines(200, seed=999)).split()[:limit])
    expected, actual = (whole_line(each, text)[-100:].argmax(-1) for each in (model, result.model))
    assert np.mean(expected == actual) >= 0.85
    assert f"at the end of texts of {tested} tokens" in " ".join(result.notes)


def test_a_recipe_is_checked_in_a_long_context_too(tmp_path):
    model = loud_from(768, 1024)
    options = {"tokenizer": save_tokenizer(tmp_path), "min_agreement": 0.85}
    # All these lines together end before the loud positions.
    quantize(model, lines(48), **options, save_recipe=tmp_path / "r.json")
    with pytest.raises(TargetNotMetError, match=r"long context.*by this recipe"):
        quantize(model, lines(160), **options, recipe=tmp_path / "r.json")


def test_lines_that_share_a_long_prompt_are_no_repeats(tmp_path):
    prompt = " ".join(lines(40))
    texts = [f"{prompt} {line}" for line in lines(6, seed=1)]
    with recorded(decoder(), texts, tokenizer=save_tokenizer(tmp_path)) as samples:
        assert samples.held_out_count == 3


def test_a_cache_that_is_given_in_the_samples_is_used_as_it_is():
    def step(seed):
        feed = {name: normal(1, 1, 3, WIDTH, seed=seed) for name in CACHE}
        return feed | {"input_ids": [[seed]], "attention_mask": [[1] * 4], "position_ids": [[3]]}

    with pytest.raises(InputError, match="cannot be confirmed on its own state"):
        quantize(decoder(), [step(seed) for seed in range(40)], min_sqnr=20)
    assert len(quantize(decoder(), map(step, range(40)), min_sqnr=20, state={}).sqnr) == 3
    unpaired = quantize(decoder(), map(step, range(40)), max_kl=0.1, state={})
    assert list(unpaired.kl) == ["logits"]
    assert "not checked, and may be far off: 'present.0.key'" in str(unpaired)


def recurrent(decay=0.99):
    """`memory` reaches the output only through the next step, and its error builds up."""
    return parse(
        """(float[1, 96] x, float[1, 96] state) => (float[1, 96] y, float[1, 96] next) {
            [entry] u = MatMul(x, b)
            [memory] v = MatMul(state, a)
            next = Add(u, v)
            [readout] y = MatMul(state, c)
        }""",
        a=np.linalg.qr(normal(96, 96))[0] * np.float32(decay),
        b=weight(96, 96),
        c=weight(96, 96, seed=1),
    )


def stream(model, xs):
    state, feeds, outputs = np.zeros((1, 96), np.float32), [], []
    for x in xs:
        feeds.append({"x": x[None], "state": state})
        y, state = run(model, **feeds[-1])
        outputs.append(y)
    return feeds, np.vstack(outputs)


@pytest.mark.quick
@pytest.mark.parametrize("with_state", [False, True])
def test_the_target_holds_when_the_model_is_fed_its_own_state(with_state):
    xs, fresh = normal(200, 96), normal(200, 96, seed=1)
    data = stream(recurrent(), xs)[0] if with_state else {"x": xs}
    result = quantize(recurrent(), data, min_sqnr=30, state={"next": "state"})
    assert "entry" in result.quantized_nodes
    assert "memory" not in result.quantized_nodes
    streamed = decibels(stream(recurrent(), fresh)[1], stream(result.model, fresh)[1])
    assert streamed >= 30
    assert result.sqnr == {"y": pytest.approx(streamed, abs=2)}
    assert "at the end of a stream of 4,096 steps" in str(result)


def short_sequences(model):
    return [feed for seed in range(12) for feed in stream(model, normal(8, 96, seed=seed))[0]]


def test_the_target_holds_in_a_stream_far_longer_than_the_samples(tmp_path):
    model, fresh = recurrent(0.995), normal(400, 96)
    options = {"data": short_sequences(model), "min_sqnr": 28, "state": {"next": "state"}}
    expected = stream(model, fresh)[1][300:]
    assert decibels(expected, stream(quantize(model, **options).model, fresh)[1][300:]) >= 28

    often_reset = quantize(model, **options, longest_stream=8, save_recipe=tmp_path / "r.json")
    assert decibels(expected, stream(often_reset.model, fresh)[1][300:]) < 22
    for longest in None, 400:
        with pytest.raises(TargetNotMetError, match=r"builds up in the state.*--longest-stream"):
            quantize(model, **options, longest_stream=longest, recipe=tmp_path / "r.json")


def test_an_error_that_still_grows_is_a_miss():
    model = recurrent(1.0)
    options = {"min_sqnr": -20, "state": {"next": "state"}, "include": "memory"}
    with pytest.raises(TargetNotMetError, match="still growing"):
        quantize(model, short_sequences(model), **options)


def test_a_model_that_cannot_run_so_long_asks_for_the_longest_stream():
    model = parse(
        """(float[1, 96] x, int64[1] step) => (float[1, 96] y, int64[1] next) {
            place = Gather(places, step)  a = Add(x, place)  y = MatMul(a, w)  next = Add(step, one)
        }""",
        places=normal(100, 96),
        w=weight(96, 96),
        one=[1],
    )
    options = {"data": {"x": normal(80, 96)}, "state": {"next": "step"}}
    with pytest.raises(InputError, match=r"float model fails.*--longest-stream"):
        quantize(model, **options)
    assert quantize(model, **options, longest_stream=100).target_met


def test_each_file_and_each_fresh_state_starts_a_sequence(tmp_path):
    parts = [normal(length, 96) for length in (9, 5, 3)]
    for number, xs in enumerate(parts):
        np.save(tmp_path / f"{number}.npy", xs)
    for data in tmp_path, [feed for xs in parts for feed in stream(recurrent(), xs)[0]]:
        with recorded(recurrent(), data, {"next": "state"}) as samples:
            assert list(map(len, samples.held_out.sequences())) == [9]
            assert list(map(len, samples.search.sequences())) == [5, 3]
            outputs = np.vstack([batch["y"] for batch in samples.held_out.expected])
        np.testing.assert_array_equal(outputs, stream(recurrent(), parts[0])[1])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"state": "next"}, "OUTPUT:INPUT, but the model has no output 'state'"),
        ({"next": "stat"}, "no input 'stat'. Did you mean 'state'"),
        ({"next": "state", "y": "state"}, "go to the same input"),
        ("next:state", "is a dict"),
    ],
)
def test_bad_pairs(state, message):
    with pytest.raises(InputError, match=message):
        quantize(recurrent(), normal(8, 96), state=state)


def test_a_longest_stream_is_refused_where_it_would_check_nothing(tmp_path):
    with pytest.raises(InputError, match="--longest-stream is for"):
        quantize(decoder(), lines(40), tokenizer=save_tokenizer(tmp_path), longest_stream=2048)
