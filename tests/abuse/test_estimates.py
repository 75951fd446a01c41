"""Steps with small operands and results that cost far more. The server has 64 MiB and 1e9 work."""

import pytest

import tensord as td


@pytest.fixture(params=["auto", "strict"])
def s(subject, request):
    with subject.server.connect() as client, client.session(compile=request.param) as session:
        yield session


def test_a_scatter_counts_each_pair_of_its_indices(s):
    zeros = td.zeros(10_000, dtype=td.int8)
    with pytest.raises(td.ResourceExhaustedError, match="of memory"):
        td.zeros((1, 1)).at[zeros[:, None], zeros].add(1).numpy()


def test_a_convolution_counts_each_product(s):
    x, weight = td.ones((1, 512, 2048), dtype=td.float32), td.ones((2048, 512, 1), dtype=td.float32)
    with pytest.raises(td.ResourceExhaustedError, match="operations"):
        td.sum(td.nn.conv(x, weight)).numpy()


@pytest.mark.parametrize("op", [lambda x: td.max(x), lambda x: td.astype(x, td.int8)[0]])
def test_half_floats_count_their_wider_copies(s, op):
    s["x"] = td.ones(12 << 20, dtype=td.float16)
    with pytest.raises(td.ResourceExhaustedError, match="of memory"):
        op(s["x"]).numpy()
