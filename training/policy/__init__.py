"""The model: loading it, turning chats into tokens, sampling from it and scoring what it sampled."""
