"""What runs a compiled step: transports, executors, state, startup, the optimizer and launching."""
