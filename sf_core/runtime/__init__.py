"""Running a training job: processes, their wiring and their supervision."""
