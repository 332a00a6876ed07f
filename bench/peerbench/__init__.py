"""Runs ebbpool and its peers on the same operations, and writes the tables that compare them.

`catalog` names the peers and rows, and `plan` chooses among them. `libraries` and `build` prepare
the programs, `peer_runs`, `ebbpool_runs` and `floor` run them, and `run` puts that in order.
`results` stores what they measured, and `figures` derives ratios from it. The modules of tables,
`headline`, `losses`, `chart` and `summary` present it, and `docs` puts that on a page.
"""
