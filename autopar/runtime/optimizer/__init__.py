"""Steps the user's optimizer class on each rank's tensors, with the user's settings."""

from autopar.rank.update.kinds import (
    check_optimizer,
    is_elementwise,
    loads_its_own_way,
    misfit,
    parameters_of,
    saves_its_own_way,
    step_hooks,
)
from autopar.runtime.optimizer.sharded import sharded_optimizer

__all__ = [
    "check_optimizer",
    "is_elementwise",
    "loads_its_own_way",
    "misfit",
    "parameters_of",
    "saves_its_own_way",
    "sharded_optimizer",
    "step_hooks",
]
