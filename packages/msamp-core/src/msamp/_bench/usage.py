"""The error for a user's mistake."""


class UsageError(Exception):
    """The user can put this right, so it is printed without a traceback."""
