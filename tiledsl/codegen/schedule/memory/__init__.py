"""Where each buffer lies in shared memory, and what orders the accesses to memory."""
