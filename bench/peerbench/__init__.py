"""Runs ebbpool and its peers on the same operations, and writes the tables that compare them.

`catalog` names the peers and rows, and `plan` chooses among them. `libraries` and `build` prepare
the programs, `peer_runs` and `ebbpool_runs` run them, and `run` puts that in order.
`results` stores what they measured, and `figures` derives ratios from it. The modules of tables,
`losses`, `chart`, `readme` and `summary` present it, `docs` gathers the tables, and
`regions` writes them into the manual.
"""
