"""What an agent acts in. Start with `envs.core`."""
