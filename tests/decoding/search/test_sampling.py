"""Compare the draws that avoid a full sort with draws from a fully sorted vocabulary."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.decoding.search.test_beam import OPTIONS
from transformer.decoding.search.sampling import _draw_from_distribution


@given(
    st.integers(0, 2**31),
    st.sampled_from([0.01, 3, 40]),
    st.sampled_from([0.05, 1.0, 1000.0]),
    st.sampled_from([0, 1, 200, 30000]),
    st.sampled_from([1.0, 0.9, 0.001]),
)
def test_a_draw_is_that_of_a_full_sort(seed, spread, temperature, top_k, top_p):
    rng = np.random.RandomState(seed)
    log_probs = (spread * rng.randn(3001)).round(3).astype(np.float32)  # This makes some ties.
    log_probs[rng.randint(3001, size=300)] = -np.inf
    order = np.argsort(-log_probs, kind="stable")[: top_k or None]
    if not top_k and top_p == 1:
        order = np.arange(3001)
    cumulative = np.exp((log_probs[order].astype(float) - log_probs.max()) / temperature).cumsum()
    total = cumulative[np.argmax(cumulative >= top_p * cumulative[-1])]
    options = OPTIONS.model_copy(
        update={"temperature": temperature, "top_k": top_k, "top_p": top_p}
    )
    for uniform in rng.rand(5):
        # Weights in fp32 may move a draw that is within rounding of a boundary.
        low, high = cumulative.searchsorted((uniform + np.array([-1e-6, 1e-6])) * total, "right")
        token = _draw_from_distribution(log_probs, uniform, options)
        assert token in order[low : high + 1] and log_probs[token] > -np.inf
