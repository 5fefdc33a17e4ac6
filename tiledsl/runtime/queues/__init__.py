"""Streams, events and graphs, and the commands that are queued on them."""
