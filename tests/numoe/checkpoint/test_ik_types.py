"""Files in ik_llama.cpp's own types."""

import struct

import pytest

from numoe.errors import InputError
from numoe.models.reading import open_model


@pytest.mark.parametrize(("number", "name"), [(139, "IQ4_K"), (144, "IQ4_KS"), (158, "IQ1_KT")])
def test_the_refusal_names_the_type_and_the_way_out(granite, tmp_path, number, name):
    data = bytearray(granite.gguf.read_bytes())
    after_name = data.index(b"token_embd.weight") + len("token_embd.weight")
    struct.pack_into("<I", data, after_name + struct.calcsize("<IQQ"), number)  # The type follows the shape.
    (path := tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(InputError, match=f"is {name}, which only ik_llama.cpp reads. Download"):
        open_model(path)
