"""Arrays and streams of other libraries. None of them is imported unless the user has done so."""
