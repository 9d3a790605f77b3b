"""What an exported folder's `train.py` has in place of autopar's runtime."""

# A process imports only its first folder's copy, and that folder may be gone when another's code needs these.
from .. import kernels, loop  # noqa: F401
from ..kernels import blockwise, recurrence  # noqa: F401
