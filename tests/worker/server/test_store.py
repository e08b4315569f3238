"""A remote worker's copy of the weights."""

import pytest

from numoe.errors import InputError
from numoe.v1 import worker_pb2 as pb
from numoe_worker.server.disk_cache import DiskCache
from numoe_worker.server.store import Store


def manifest(name="model.gguf", file="model.gguf"):
    return pb.Manifest(name=name, files={file: 1}, fingerprint="0" * 64)


@pytest.mark.parametrize("name", ["a/b", "..", "a\\..\\..\\b", "\\b", "C:b"])
def test_a_name_that_leaves_the_folder_on_any_system_is_refused(tmp_path, name):
    store = Store(None, DiskCache(tmp_path, limit=1 << 20))
    for wrong in (manifest(name=name), manifest(file=name)):
        with pytest.raises(InputError, match="not a plain one"):
            store.missing(wrong)


def test_a_name_may_have_a_tag(tmp_path):
    store = Store(None, DiskCache(tmp_path, limit=1 << 20))
    assert store.missing(manifest(name="granite:1b.gguf")) == []
