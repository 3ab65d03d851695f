"""Telling the user's code from ours and from installed packages."""

import os
import sysconfig

import torch

from lightning_pp import errors

PACKAGE = os.path.dirname(errors.__file__) + os.sep
_NOT_USERS = (PACKAGE, sysconfig.get_path("stdlib"), "<frozen")
_BOOKKEEPERS = (PACKAGE, os.path.join(os.path.dirname(torch.__file__), "_"))
_INSTALLED = {"site-packages", "dist-packages"}  # Also the user's, the system's, or those that a `.pth` file adds.


def reads_for_itself(filename: str) -> bool:
    """Whether code there looks at `.grad` for its own bookkeeping, as ours and torch's compiler do."""
    return filename.startswith(_BOOKKEEPERS)


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_NOT_USERS) and _INSTALLED.isdisjoint(filename.split(os.sep))
