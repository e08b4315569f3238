"""How the client turns its options into a request."""

from numoe.client import _request


def test_sampling_options_join_a_whole_sampling():
    sampling = _request("Hi", sampling={"top_k": 3, "temperature": 1}, temperature=0).sampling
    assert (sampling.top_k, sampling.temperature) == (3, 0)
    assert sampling.HasField("temperature")
