"""mypy checks this file: to a user's type checker, `rank` is the function and not the folder."""

from typing import assert_type

import autopar as ap
import autopar.rank.loop
from autopar import rank

assert_type(ap.rank(), int)
assert_type(autopar.rank(), int)
assert_type(rank(), int)
