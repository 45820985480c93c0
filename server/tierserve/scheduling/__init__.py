"""Which tier serves a request: the latency model and the policy."""
