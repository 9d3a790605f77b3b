"""Decentralized training: running each replica's step, and keeping their values apart."""
