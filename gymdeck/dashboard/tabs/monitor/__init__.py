"""The Monitor tab: `tab` lays it out and ticks it, and each view has a file."""
