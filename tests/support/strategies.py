"""Hypothesis's strategies. They are apart from the other support, which the GPU tests import without Hypothesis."""

from hypothesis import strategies as st

from tests.support.weight_files import FAULTS

# A fault of a file of weights, and a number that picks its tensor or its length.
faults = st.tuples(st.sampled_from(FAULTS), st.integers(0, 2**20))
