"""Tells that `torch.manual_seed` was called, which the generator's state does not show if the seed is the same."""

from __future__ import annotations

import torch


def latest_seeding() -> tuple[object, ...]:
    """Objects of which each call replaces at least one: it leaves a note for each kind of device not in use."""
    trackers = (torch.cuda._lazy_seed_tracker, torch.xpu._lazy_seed_tracker)
    return tuple(tracker.manual_seed_all_cb for tracker in trackers)
