"""A ladder of real models under a real trace, against each of its rungs and against llama-server."""
