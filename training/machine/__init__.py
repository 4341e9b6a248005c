"""This machine's hardware, and estimates of the memory and time that a run needs. Never imports torch."""
