"""The benchmark that proves a GPU machine. Run it as `python -m benchmarks.gpu`."""
