"""The reverse pass: one kernel that repeats a block's work, and then goes back through it."""
