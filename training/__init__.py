"""From a config to a trained, measured agent."""
