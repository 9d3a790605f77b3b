"""Every private torch name that autopar uses, so that a torch upgrade is this file's problem."""

from __future__ import annotations
