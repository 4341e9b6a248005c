"""The Setup tab: a model and an environment, which Training and the Demo then use."""
