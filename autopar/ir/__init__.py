"""The sharded graph, its own ops, and a rank's program."""
