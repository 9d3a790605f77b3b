"""What `parallelize` returns, and the compiles and runs behind it. A call passes through three layers:

    program.py    the public methods: checks their arguments, and answers questions about the plan
    engine.py     what a running call needs: the connection, startup, the seed, agreement between ranks, the runners
    compiler.py   from a batch to its plan: traces and compiles once for each signature, and keeps them in `cache.py`

`api.py` builds the three from the user's arguments. The engine hands a decentralized step to `replicas.py`. The
compiler asks `auto_plan.py` for what the strategy leaves open, `kept_layouts.py` for where the weights already are, and
`advice.py` for warnings.
"""
