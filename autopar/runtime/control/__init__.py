"""Which job a process belongs to, and how its ranks stay in step and fail together."""
