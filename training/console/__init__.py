"""What the commands print, and how they follow a run."""
