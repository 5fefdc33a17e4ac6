"""From a call's arguments to the driver.

The arguments are bound (`definitions`), taken apart (`spreading`), and checked each alone
(`arguments`) and then all together (`calls`, `aliasing`). A device turns the call into numbers
(`launches`), as several kernels if it has `sums`, and `cuda_launch` gives those to the driver.
All but that last step work on symbols too, which is how a plan is made.
"""
