"""Telling the user's code from ours and from installed packages."""

import os
import sysconfig

from lightning_pp import errors

PACKAGE = os.path.dirname(errors.__file__) + os.sep
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<frozen")


def is_users_file(filename: str) -> bool:
    return not filename.startswith((PACKAGE, *_LIBRARIES))
