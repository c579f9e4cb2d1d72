"""The one exception that stands for a mistake in the user's input."""


class DamroError(Exception):
    """Bad input or settings. The message names the file, line or option; commands print it without a traceback."""
