"""How a step is computed and sampled: torch on any device, native C++ on a CPU, Triton on a GPU."""
