"""The Demo tab: ask the base and the trained model, watch them play, or play yourself."""
