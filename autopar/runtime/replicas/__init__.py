"""Decentralized training at run time: each replica steps its own weights on its own rows, and averages them with peers.

The rest of the package enters this folder at three points, which import-linter holds:

    program/replicas.py     `runner.py`: deals the rows, and runs every replica's plan as one step
    runtime/checkpoint/     `checkpoint.py`: stores and reads each replica's own values, and its `ring.py`
    runtime/optimizer/      `optimizer.py`: refuses settings that differ between replicas

Otherwise the runtime knows only the placement `Apart`: shards that differ along dp, whose whole is their average. The
compiler's side is `passes/replicas/`, which only the driver enters, and a rank's code calls `rank/averaging.py`.
"""
