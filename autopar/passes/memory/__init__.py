"""Passes that trade traffic or compute for memory: ZeRO and recompute."""
