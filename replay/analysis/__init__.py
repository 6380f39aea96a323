"""From a capture to a verdict, the sample, the cause and a fix.

Model code runs in the replay worker, so nothing here imports torch.
"""
