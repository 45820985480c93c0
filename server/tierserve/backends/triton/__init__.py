"""The GPU back end: Triton kernels, recorded from the forward pass and replayed as CUDA graphs."""
