"""The Python side of tracing: what state `loss` can reach, what it read (guards) and what it wrote.

`reach` snapshots the `places` that hold values. While the step runs, `watch` hands each executed line to `reads`,
which follows that line's `accesses` along `trails` of live objects. `writes`, `effects` and `guards` use the marks.
"""

from autopar.trace.python.effects import Changes, take_back
from autopar.trace.python.guards import Guards
from autopar.trace.python.places import MISSING
from autopar.trace.python.reach import Reach, reach
from autopar.trace.python.watch import Watcher
from autopar.trace.python.writes import TensorWrite

__all__ = ["MISSING", "Changes", "Guards", "Reach", "TensorWrite", "Watcher", "reach", "take_back"]
