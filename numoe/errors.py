"""Errors whose message is meant for the user: what was wrong, where, and what to do."""


class NumoeError(Exception):
    """The base of the other errors. Raised itself, it is a failure that fits none of them."""

    status = "INTERNAL"  # This names the gRPC status that carries the error.


class InputError(NumoeError):
    """A bad file, flag or request. Trying again will not help."""

    status = "INVALID_ARGUMENT"


class UnavailableError(NumoeError):
    """The service cannot be reached, is still loading, or has lost a worker."""

    status = "UNAVAILABLE"


class BusyError(NumoeError):
    """The queue is full, or a message is too large."""

    status = "RESOURCE_EXHAUSTED"


class DeadlineError(NumoeError):
    """The request took longer than its time limit."""

    status = "DEADLINE_EXCEEDED"


class UnknownModelError(InputError):
    """The service has no model of that name."""

    status = "NOT_FOUND"


class UnsupportedError(InputError):
    """The model cannot do this kind of work, or has not been set up for it."""

    status = "UNIMPLEMENTED"
