"""What every phase of a run works with: its parts, its budget, and the ways to measure the model."""

from training.job.job import Job, without_tokens

__all__ = ["Job", "without_tokens"]
