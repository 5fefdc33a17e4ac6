"""Shows what the compiler made of a kernel."""
