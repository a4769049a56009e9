"""The training API beside PEFT and PyTorch: a supervised loop, and each loss of RL."""
