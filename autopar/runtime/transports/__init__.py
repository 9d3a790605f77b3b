"""Ways to move tensors between ranks."""
