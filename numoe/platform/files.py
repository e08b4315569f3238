"""What numoe needs of files, beyond reading and writing."""

import sys

if sys.platform == "win32":
    from numoe.platform.windows import files as _system
else:
    from numoe.platform.linux import files as _system

bytes_on_disk = _system.bytes_on_disk
cache_home = _system.cache_home
drop_from_cache = _system.drop_from_cache
grow_sparse = _system.grow_sparse
native_file = _system.native_file
open_uncached = _system.open_uncached
own_user = _system.own_user
scratch_file = _system.scratch_file
try_to_lock = _system.try_to_lock
