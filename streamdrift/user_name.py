"""The default author of an operator's command."""

import getpass


def get_user_name() -> str:
    """Return the login name, or ``unknown`` in a container whose user id has no name."""
    try:
        return getpass.getuser()
    except OSError:
        return "unknown"
