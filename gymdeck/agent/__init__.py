"""Using a trained agent: conversations with it, and an OpenAI-compatible server. Nothing here imports torch."""
