"""Running a PyTorch function of fixed-shape tensors faster: compiled by XLA on a CPU, or as a CUDA graph."""
