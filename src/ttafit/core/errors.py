"""Errors that a user can act on. Each message names the file, the cause and the remedy."""


class TtafitError(Exception):
    """Base class of the errors that the command line prints as one message."""


class InputError(TtafitError, ValueError):
    """An image, label, card, policy or option is invalid."""


class ModelError(TtafitError, RuntimeError):
    """The model failed, or returned an invalid output."""
