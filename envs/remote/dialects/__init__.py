"""How each kind of server carries one step, and how its replies and schemas are read."""
