"""What the Python tests share: generated models, adapters and data, and a way to run nibble."""
