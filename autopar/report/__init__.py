"""Plans and results as users read them."""
