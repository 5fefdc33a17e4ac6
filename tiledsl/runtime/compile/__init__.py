"""Finds or makes the code for a call: variants, the disk cache and dumps, over `codegen.driver`."""
