"""What `parallelize` returns, and the compiles and runs behind it."""
