"""Finding envs, reading their spaces, and stepping any kind of env as a batch of agents."""
