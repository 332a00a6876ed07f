"""Runs whole PyTorch and CuPy programs on ebbpool and on their own allocators.

`cli` picks rows, `measures` fills each one in through `workers`, and `tables` writes them up.
`serve`, `digests` and `programs` run inside a worker, and only they import a GPU library.
"""
