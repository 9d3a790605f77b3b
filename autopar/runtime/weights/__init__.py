"""From a file or a state dict to a value for each of the model's tensors, as the model's own library would load it."""

from autopar.runtime.weights.matching import Matched, open_loads
from autopar.runtime.weights.missing import check_filled

__all__ = ["Matched", "check_filled", "open_loads"]
