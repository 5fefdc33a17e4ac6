"""From a call's arguments to the driver.

A full launch binds the arguments (`definitions`), checks each (`arguments`) and then all together
(`calls`, `aliasing`), has its device make a plan (`plans`), and starts it (`cuda_launch`).
A later call with the same metadata is looked up (`dispatch`) and repeated (`replay`).
A kernel that has sums is launched as several (`sums`).
"""
