"""Event loops, the processes that they run in, and the transports between them. Nothing here knows of RL."""
