"""The five built-in environments, and the sandbox that runs model-written Python for them."""
