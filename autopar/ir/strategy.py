"""Options that change what a step costs."""

from __future__ import annotations

from dataclasses import dataclass

from autopar.errors import SpecError


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """How to run a step, beyond the specs.

    `bucket_bytes` is the size of the buffers in which gradients are reduced together.
    """

    bucket_bytes: int = 16 * 2**20

    def __post_init__(self) -> None:
        if isinstance(self.bucket_bytes, bool) or not isinstance(self.bucket_bytes, int) or self.bucket_bytes < 1:
            raise SpecError(f"bucket_bytes is {self.bucket_bytes!r}", fix="a positive number of bytes, such as 2**24")
