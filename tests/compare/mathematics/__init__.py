"""Does nibble compute what transformers + PEFT + bitsandbytes compute? See docs/testing.md."""
