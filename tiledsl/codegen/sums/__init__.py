"""Turns a kernel that has sums into ordinary kernels, before any facts are found.

Blocks that may add to the same place get separate copies of the sum, in a workspace, and a second
kernel merges the copies. `planning` decides how many there are, from the launch's sizes alone, so
the order of the additions never changes. `looping` gives each block several of the grid's, and
`promotion` keeps what it adds in registers. `places` proves which additions cannot meet, `lowering`
makes them stores, updates or atomics, and `merging` writes the second kernel.
"""
