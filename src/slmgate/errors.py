"""Errors that a user can act on, each with its exit status."""


class SlmgateError(Exception):
    """Its message is complete by itself: the command line prints it with no traceback."""

    exit_status = 3


class UsageError(SlmgateError):
    """The arguments or the installation do not allow what was asked."""

    exit_status = 2


class ConfigError(UsageError):
    """A setting is unknown, has the wrong type, or conflicts with another."""


class DataError(UsageError):
    """A file cannot be read, or can be read in more than one way."""


class MissingExtraError(UsageError):
    """An optional dependency is not installed."""

    @classmethod
    def naming(cls, feature: str, extra: str) -> "MissingExtraError":
        return cls(f'{feature} needs the {extra} extra. In your clone of slmgate, run: pip install ".[{extra}]"')


class BackendError(SlmgateError):
    """A runtime crashed or a server does not answer, so the evidence is incomplete."""


class OutOfMemoryError(BackendError):
    """A model does not fit in its target's memory."""


class StoreError(SlmgateError):
    """The store cannot be read or written."""
