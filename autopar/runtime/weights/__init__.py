"""From a file or a state dict to a value for each of the model's tensors, as the model's own library would load it."""

from autopar.runtime.weights.holes import check_filled
from autopar.runtime.weights.matching import Matched, open_loads

__all__ = ["Matched", "check_filled", "open_loads"]
