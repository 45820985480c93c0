"""The CPU back end: C++ kernels that replay a recorded forward pass."""
