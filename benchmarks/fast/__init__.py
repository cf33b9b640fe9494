"""Whole steps of unedited scripts under `--fast`, beside torch.amp and a hand rewrite with torch.compile."""
