"""The exception whose message is shown to users, and classification of OS errors."""

import errno


class InputError(Exception):
    """Input that cannot be used. The message names the file or value, and the cause."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
