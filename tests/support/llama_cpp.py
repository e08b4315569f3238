"""llama.cpp, the reference for GGUF files. It lives in an environment of its own."""

import os

import pytest


def llama_python():
    """The interpreter that has llama-cpp-python. Without one, the test is skipped."""
    python = os.environ.get("NUMOE_TEST_LLAMA_PYTHON")
    if not python:
        pytest.skip("NUMOE_TEST_LLAMA_PYTHON does not name a Python that has llama-cpp-python")
    return python
