"""The passes from one traced graph to each rank's program, and the driver that runs them."""
