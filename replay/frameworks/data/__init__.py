"""How data libraries number and name their rows.

This runs in the job, and imports none of them, nor torch.
"""
