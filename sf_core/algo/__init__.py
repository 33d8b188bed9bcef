"""Pure tensor functions: advantages, losses and schedules."""
