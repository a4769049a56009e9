"""DPO in nibble and in TRL: the steps, the evaluation, and the tokens of each shape of row."""
