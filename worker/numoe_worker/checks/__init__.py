"""Each operation against plain numpy, with weights that the gguf package decodes.

`numoe doctor --kernels` runs each check once, and the tests run them around every tile's edges.
A check returns its largest error, relative to the largest value of the right answer.
"""
