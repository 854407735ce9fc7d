"""How a command ends. `farm.cli` prints each of these as one line and exits with its code."""


class FarmError(Exception):
    """The farm itself failed: its database, its cluster or its disk."""

    exit_code = 3


class UsageError(FarmError):
    """A flag, a file or a setting is wrong."""

    exit_code = 2


class GateFailed(FarmError):
    """A check that was asked for did not hold."""

    exit_code = 1
