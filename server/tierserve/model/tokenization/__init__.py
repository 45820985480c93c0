"""A model's tokenizer, with the special tokens, templates and sampling defaults that are stored beside it."""
