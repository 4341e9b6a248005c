"""The Training tab: the settings of a run, and the plan that they add up to."""
