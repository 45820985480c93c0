"""Text in, text out, with no HTTP: tokenizing, chat templates, streamed decoding and stop strings."""
