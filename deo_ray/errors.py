"""The errors that users see. Each message names the cause and, where there is one, the cure."""


class DeoRayError(Exception):
    """A failure that is shown as one message, with no traceback."""


class InputError(DeoRayError):
    """The files, settings or weights that the user gave cannot be used."""


class LimitError(InputError):
    """The input is past a stated limit."""


class StorageError(DeoRayError):
    """An object stayed unreadable or unwritable after retries."""


class ChecksumError(StorageError):
    """An object is damaged, so trying again cannot help."""


class TrainingError(DeoRayError):
    """A run had to stop."""


class ForbiddenError(InputError):
    """A server was asked for something outside the places that it may use."""


class NotFoundError(InputError):
    """A server has no model or job of that name."""


class BusyError(DeoRayError):
    """A server's queue is full."""
