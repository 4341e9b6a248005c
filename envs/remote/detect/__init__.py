"""Finding out what a server speaks and means. It is done once, when connecting."""
