"""Telling the user's code from ours and from installed packages."""

import os
import sysconfig

from lightning_pp import errors

PACKAGE = os.path.dirname(errors.__file__) + os.sep
_NOT_USERS = (PACKAGE, sysconfig.get_path("stdlib"), "<frozen")
_INSTALLED = {"site-packages", "dist-packages"}  # Also the user's, the system's, or those that a `.pth` file adds.


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_NOT_USERS) and _INSTALLED.isdisjoint(filename.split(os.sep))
