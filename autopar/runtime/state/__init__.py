"""Who has the present value of each of the user's tensors, and how it gets its first."""
