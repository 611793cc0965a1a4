"""Names that have moved."""

from truetune.core.users_code import is_users, users_file, users_modules
from truetune.keys.reach import Reach

__all__ = ["Reach", "is_users", "users_file", "users_modules"]
