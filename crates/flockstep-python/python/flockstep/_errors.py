"""The exceptions that Flockstep treats apart, or raises itself."""


class UsageError(Exception):
    """What was asked for cannot work. Its message is shown with no traceback."""


class RunError(Exception):
    """A run that was started from Python has failed, or was stopped from outside."""
