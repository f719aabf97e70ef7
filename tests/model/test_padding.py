"""Batches of series of unequal length: padding informs no fill, and nothing is learnt from it."""

import warnings

import pandas as pd
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from torchimpute import Imputer, impute

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAN, LENGTHS = torch.nan, [30, 12, 21, 1]


def walks(lengths, seed=0):
    """Far from zero, and with a few steps that are empty."""
    generator, found = torch.Generator().manual_seed(seed), []
    for length in lengths:
        steps = torch.randn(length, 3, generator=generator, dtype=torch.float64)
        x = 500 + (steps + steps[:, :1]).cumsum(0)
        found.append(x.masked_fill(torch.rand(x.shape, generator=generator) < 0.3, NAN))
    return found


@pytest.fixture(scope="module", params=[{}, {"causal": True, "keep_rows": False}, {"max_gap": 4}])
def layer(request):
    return Imputer(time=True, **request.param).fit(torch.stack(walks([30] * 12, 1))).eval()


def padded(series, value=0.0, side="right"):
    return pad_sequence(series, batch_first=True, padding_value=value, padding_side=side)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("value", "side", "lengths"),
    [
        (0.0, "right", None),
        (0.0, "left", None),
        (NAN, "left", None),
        (NAN, "right", LENGTHS),
        (-torch.inf, "right", LENGTHS),
        (500.0, "right", torch.tensor(LENGTHS)),
    ],
)
def test_a_series_is_filled_as_it_is_alone(layer, value, side, lengths):
    series = walks(LENGTHS)
    series[0][:2], series[1][-2:] = NAN, NAN
    x = padded(series, value, side)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found, filled = layer.explain(x, lengths=lengths), layer(x, lengths=lengths)
    assert_same(filled, found.values)
    for i, own in enumerate(series):
        steps, alone = slice(len(own)) if side == "right" else slice(-len(own), None), own[None]
        assert_same(filled[i, steps], layer(alone)[0])
        assert_same(found.std[i, steps], layer.explain(alone).std[0])
    seen = ~x.isnan()
    assert filled[seen].equal(x[seen]) and not (found.missing[seen].any() or found.std[seen].any())
    assert not found.fallback[seen.all(2)].any()
    assert layer.sample(x, 2, lengths=lengths)[1][seen].equal(x[seen])
    assert layer.encode(x, lengths=lengths).missing.equal(~seen)


def test_an_empty_start_is_still_filled_from_what_follows():
    layer, x = Imputer(time=True).fit(torch.stack(walks([30] * 12, 1))), walks([20])[0] + 8
    x[:2] = NAN
    assert_same(layer.eval()(x[None])[0, :2], layer(x)[:2])
    assert_same(layer.train()(x[None])[0, :2], layer(x)[:2])


def test_masked_zeros_are_still_padding(layer):
    x = padded(walks(LENGTHS))
    x[:, ::2, 0] = NAN
    assert_same(layer(x)[1, :12], layer(x[1:2, :12])[0])


def test_zeros_are_data_where_they_are_usual_or_lengths_say_so(layer):
    rain = (torch.stack(walks([30] * 12))[..., :1] - 502).clamp_min(0)
    dry = torch.tensor([0, 0, 0, NAN, 0, 0]).double()[:, None]
    gauge = Imputer(time=True).fit(rain).eval()
    assert_same(gauge(dry[None])[0], gauge(dry))
    x = walks([8])[0].nan_to_num(500) - 500
    x[0], x[1, 0] = 0, NAN
    centred = Imputer(time=True).fit(torch.stack(walks([30] * 12)) - 500).eval()
    assert_same(centred(x[None], lengths=[8])[0], centred(x))
    assert not centred(x[None])[0].allclose(centred(x))


@pytest.mark.parametrize("options", [{}, {"time": True}], ids=str)
def test_nothing_is_learnt_from_padding(options):
    series, x = walks(lengths := LENGTHS * 4), walks([15], 2)[0]
    fits = [
        Imputer(**options).fit(padded(series, 7.0), lengths=lengths),
        Imputer(**options).fit(padded(series)),
        Imputer(**options).fit(padded(series, side="left")),
    ]
    for other in fits[1:]:
        assert_same(other.eval()(x), fits[0].eval()(x))
    streamed = Imputer(**options).fit([padded(series[:7]), padded(series[7:])])
    assert streamed.encode(x).numbers.allclose(fits[0].encode(x).numbers, atol=0.5)
    filled = impute(padded(series, 7.0), lengths=lengths, **options)
    assert_same(filled, fits[0](padded(series, 7.0), lengths=lengths))


@pytest.mark.parametrize("options", [{}, {"time": True}], ids=str)
def test_gradients_and_compile(options):
    layer = Imputer(add_indicator=True, **options).fit(torch.stack(walks([30] * 6, 1)))
    x, results = padded(walks(LENGTHS), 500.0), []
    x[0, 0] = NAN
    torch.compiler.reset()
    for call in layer, torch.compile(layer, backend="aot_eager", fullgraph=True):
        y = call(x.requires_grad_(), lengths=torch.tensor(LENGTHS))
        results.append((y, *torch.autograd.grad(y[1, :12].sum(), x)))
    assert_same(*results)
    assert results[0][1][1, :12].any() and not results[0][1][1, 12:].any()


@pytest.mark.parametrize(
    ("lengths", "words"),
    [([30] * 30, "batch_first=True"), ([30, 31, 1, 1], "holds 31"), ([1.0] * 4, "whole numbers")],
)
def test_wrong_lengths_are_refused(layer, lengths, words):
    with pytest.raises((TypeError, ValueError), match=words):
        layer(padded(walks(LENGTHS)), lengths=lengths)


def test_what_has_no_padding_says_what_to_pass():
    series = walks(LENGTHS)
    layer = Imputer().fit(series[0])
    jagged = torch.nested.nested_tensor(series, layout=torch.jagged)
    for x in pack_sequence(series, False), jagged, torch.nested.nested_tensor(series):
        for call in layer, impute, Imputer().fit, lambda x: Imputer().fit(iter([(x, 0)])):
            with pytest.raises(TypeError, match=r"pass a padded tensor and lengths="):
                call(x)
    with pytest.raises(TypeError, match="group"):
        layer(pd.DataFrame(series[0].numpy()), lengths=[30])
    for record in torch.jit.script, lambda module: torch.jit.trace(module, series[0]):
        with pytest.raises(RuntimeError, match=r"use torch\.export\.export"):
            record(torch.nn.Sequential(layer))
