"""Keeps the sums of products in tensor memory, and gives products to a warp of their own."""
