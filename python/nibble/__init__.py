"""nibble finetunes language models with QLoRA. The `nibble` command comes with this package."""
