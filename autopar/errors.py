"""The errors and the warning that users see. They are defined in `rank/`, since an exported folder raises them too."""

from autopar.rank.errors import *  # noqa: F403
from autopar.rank.errors import AutoparError, AutoparWarning

for _kind in (AutoparError, AutoparWarning, *AutoparError.__subclasses__()):
    _kind.__module__ = __name__  # As tracebacks show it.
