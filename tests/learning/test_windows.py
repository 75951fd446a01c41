"""Convolution against SciPy, and pooling against a loop over the windows."""

import itertools

import numpy as np
import pytest
import scipy.signal

import tensord as td
from tensord import nn


def sample(*shape, dtype=np.float64):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def correlate(x, weight, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    margins = np.broadcast_to(
        np.transpose([padding]) if np.ndim(padding) < 2 else padding, (rank, 2)
    )
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *margins])
    spread = np.zeros((*weight.shape[:2], *(dilation * (np.array(weight.shape[2:]) - 1) + 1)))
    spread[(..., *[slice(None, None, gap) for gap in dilation])] = weight
    group_of = np.arange(len(weight)) * groups // len(weight)
    maps = [
        [
            scipy.signal.correlate(np.split(image, groups)[group], kernel, "valid", "direct")[0]
            for group, kernel in zip(group_of, spread, strict=True)
        ]
        for image in x
    ]
    return np.array(maps)[(..., *[slice(None, None, step) for step in stride])]


def test_conv_is_a_cross_correlation_in_one_to_three_dimensions(strict_session):
    cases = [
        (sample(2, 3, 9), sample(4, 3, 2), {}),
        (sample(2, 4, 9), sample(6, 2, 3), {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}),
        (sample(1, 3, 7, 8), sample(3, 1, 3, 2), {"padding": (0, 2), "groups": 3}),
        (sample(2, 2, 7, 8), sample(1, 2, 2, 3), {"stride": (3, 1), "dilation": (1, 2)}),
        (sample(1, 2, 4, 5, 6), sample(2, 2, 2, 3, 1), {"stride": (1, 2, 3), "padding": 1}),
    ]
    cases += [
        (sample(1, 2, 5, 5, dtype=dtype), sample(2, 2, 3, 3, dtype=dtype), {})
        for dtype in (td.float32, td.float16, td.bfloat16)
    ]
    results = td.Optional(*[nn.conv(x, w, **settings) for x, w, settings in cases]).numpy()
    for result, (x, w, settings) in zip(results, cases, strict=True):
        expected = correlate(x, w, **settings).astype(x.dtype)
        np.testing.assert_array_equal(result, expected, strict=True)


def test_conv_takes_a_bias_named_paddings_and_any_batch(strict_session):
    x, w, bias = sample(2, 2, 5, 6), sample(3, 2, 4, 3), sample(3)
    same, valid, lone, empty = td.Optional(
        nn.conv(x, w, bias, padding="same"),
        nn.conv(x, w, padding="valid"),
        nn.conv(x[0], w),
        nn.conv(x[:0], w),
    ).numpy()
    expected = correlate(x, w, padding=[(1, 2), (1, 1)]) + bias[:, None, None]
    np.testing.assert_array_equal(same, expected)
    np.testing.assert_array_equal(valid, correlate(x, w))
    np.testing.assert_array_equal(lone, valid[0])
    assert empty.shape == (0, 3, 2, 4)


def test_conv_compiles_at_once_in_auto_and_never_refuses_it(client):
    with client.session(compile="auto") as s:
        assert s.run("conv", np.ones((1, 1, 3)), np.ones((1, 1, 2))).tolist() == [[[2, 2]]]
    refused = pytest.raises(td.FailedPreconditionError, match="a step with conv must be compiled")
    with client.session(compile="never"), refused:
        nn.conv(np.ones((1, 1, 3)), np.ones((1, 1, 2))).numpy()


def pooled(reduce, x, size, stride, padding, dilation=1, fill=np.nan):
    """Padding is NaN, unless a `fill` is given, and `reduce` must skip it."""
    rank = len(size)
    x = np.pad(x, [(0, 0)] * (x.ndim - rank) + [(padding, padding)] * rank, constant_values=fill)
    reaches = [dilation * (n - 1) + 1 for n in size]
    starts = [range(0, n - r + 1, stride) for n, r in zip(x.shape[-rank:], reaches, strict=True)]
    values = [
        reduce(
            x[(..., *[slice(i, i + r, dilation) for i, r in zip(corner, reaches, strict=True)])],
            axis=tuple(range(-rank, 0)),
        )
        for corner in itertools.product(*starts)
    ]
    return np.stack(values, -1).reshape(*x.shape[:-rank], *map(len, starts))


def test_pools_reduce_each_window(s):
    cases = []
    for x, size, stride, padding in [
        (sample(2, 3, 9), (2,), 2, 0),
        (sample(3, 9), (3,), 2, 1),
        (sample(1, 2, 7, 8), (3, 2), 2, 1),
        (sample(1, 2, 6, 6), (6, 6), 1, 0),
        (sample(1, 1, 4, 5, 6), (2, 3, 2), 3, 0),
    ]:
        given = x, size, stride, padding
        cases += [
            (nn.max_pool(*given), pooled(np.nanmax, *given)),
            (nn.avg_pool(*given), pooled(np.mean, *given, fill=0)),
            (nn.avg_pool(*given, count_include_pad=False), pooled(np.nanmean, *given)),
        ]
    x = sample(2, 2, 7, 8)
    cases += [
        (nn.max_pool(x, 2), pooled(np.max, x, (2, 2), 2, 0)),
        (nn.max_pool(x, 3, 1, 1, dilation=2), pooled(np.nanmax, x, (3, 3), 1, 1, 2)),
    ]
    results = td.Optional(*[tensor for tensor, _ in cases]).numpy()
    for result, (_, expected) in zip(results, cases, strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)


def test_ceil_mode_adds_a_window_only_if_it_starts_before_the_end(session):
    x = np.float32([[[1, 2, 3, 4, 5]]])
    assert nn.max_pool(x, 2, ceil_mode=True).tolist() == [[[2, 4, 5]]]
    assert nn.avg_pool(x, 2, ceil_mode=True).tolist() == [[[1.5, 3.5, 5]]]
    assert nn.avg_pool(x, 2, padding=1, ceil_mode=True).tolist() == [[[0.5, 2.5, 4.5]]]


def test_max_pool_keeps_nan_and_never_picks_the_padding(s):
    assert nn.max_pool(np.int8([[[-5, -7]]]), 2, padding=1).tolist() == [[[-5, -7]]]
    np.testing.assert_array_equal(nn.max_pool(np.array([[[1, np.nan, 2, 3]]]), 2), [[[np.nan, 3]]])


X, W = np.ones((1, 4, 5)), np.ones((2, 4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv(X, W, groups=2), "the channels do not fit groups=2"),
        (lambda: nn.conv(X, W, groups=0), "the channels do not fit groups=0"),
        (lambda: nn.conv(X, W, dilation=3), "the window is larger"),
        (lambda: nn.conv(X, W, stride=0), "stride must be 1 integers from 1"),
        (lambda: nn.conv(X, W, padding=(1, 1)), "padding must be 1 integers"),
        (lambda: nn.conv(X, W, stride=2, padding="same"), "with a stride of 1"),
        (lambda: nn.conv(X, W, np.ones(3)), r"the bias must have the shape \[2\]"),
        (lambda: nn.conv(X, W[0]), "1 to 3 spatial axes"),
        (lambda: nn.conv(X.astype(int), W.astype(int)), "one float dtype"),
        (lambda: nn.max_pool(X, 6), "the window is larger"),
        (lambda: nn.max_pool(X, 3, padding=2), "at most half"),
        (lambda: nn.avg_pool(X[0], 2), "1 to 3 non-empty spatial axes"),
    ],
)
def test_a_mistake_raises_at_the_call(call, message):
    with pytest.raises(td.InvalidArgumentError, match=message):
        call()
