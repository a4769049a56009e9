"""Speed and memory, beside the Python stack. See docs/testing.md."""
