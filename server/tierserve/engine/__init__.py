"""Token ids in, token ids out: the scheduler, the KV cache and the loop."""
