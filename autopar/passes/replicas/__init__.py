"""Decentralized training: the exchange of weights between replicas."""
