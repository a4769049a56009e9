"""The template interpreter, published templates and tokenizers, against transformers."""
