"""Mixtures of experts: from the code that one device runs to routed ops, and from those to rows that travel."""
