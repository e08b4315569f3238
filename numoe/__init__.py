"""numoe's Python client. The names in `__all__`, and the stubs in `numoe.v1`, are the public API."""

from typing import TYPE_CHECKING

from numoe.errors import BusyError, InputError, NumoeError, UnavailableError

if TYPE_CHECKING:
    from numoe.client import Client

__version__ = "0.2.0"
__all__ = ["BusyError", "Client", "InputError", "NumoeError", "UnavailableError"]


def __getattr__(name: str) -> object:
    """Puts off importing gRPC, which `numoe --help` has no time for."""
    if name != "Client":
        raise AttributeError(f"module 'numoe' has no attribute {name!r}")
    from numoe.client import Client

    return Client
