"""What is timed: each case's inputs, its work, and the launch of each contender."""
