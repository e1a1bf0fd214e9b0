"""The errors that a user can act on. Any other exception is a bug."""


class StreamdriftError(Exception):
    """An operation failed, for the reason in the message. The command exits with status 1."""

    exit_status = 1


class InputError(StreamdriftError):
    """The usage, config or input is invalid. The command exits with status 2."""

    exit_status = 2


class StateError(StreamdriftError):
    """Stored bytes are corrupt, or were written by a newer version."""
