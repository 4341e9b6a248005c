"""The processes that carry out a run: launching, supervising and stopping them."""
