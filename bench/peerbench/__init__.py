"""Runs ebbpool and its peers on the same operations, and writes the tables that compare them.

`catalog` names the peers and rows. `libraries` and `build` prepare the programs, `peer_runs` and
`ebbpool_runs` run them, and `run` puts that in order. `results` stores what they measured,
`figures` derives ratios from it, and `tables`, `summary` and `docs` present it.
"""
