"""Each model family has a file with a `FAMILY` in it, which says how the family differs from Llama or Mixtral."""
