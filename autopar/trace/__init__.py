"""From the user's Python to one functional graph of forward and backward."""
