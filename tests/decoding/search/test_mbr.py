"""Compare the scores of minimum Bayes risk decoding with sacreBLEU's chrF."""

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from transformer.decoding.search.mbr import mbr_scores


@given(st.lists(st.text("ab 你\t🙂", max_size=14), min_size=1, max_size=5))
def test_the_scores_are_the_mean_chrf_of_sacrebleu(texts):
    expected = [
        np.mean([sacrebleu.sentence_chrf(text, [reference]).score for reference in texts])
        for text in texts
    ]
    assert mbr_scores(texts) == pytest.approx(expected)
