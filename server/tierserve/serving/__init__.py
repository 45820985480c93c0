"""One plain request and one stream of typed events, for every protocol and for `LLM`. Nothing here knows HTTP."""
