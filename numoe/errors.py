"""Errors whose message is meant for the user: what was wrong, where, and what to do."""


class NumoeError(Exception):
    """The base of the others, and a failure that is none of them."""

    status = "INTERNAL"  # The name of the gRPC status that carries it.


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
    """The request took longer than it may."""

    status = "DEADLINE_EXCEEDED"
