"""The ways to other ranks that need no watch over the processes. `runtime/transports` adds the others."""
