"""The load generator. It speaks only HTTP, so it measures any OpenAI-compatible server.

Workloads, traces, results and summaries need nothing beyond numpy, so they can drive an engine directly too.
"""
