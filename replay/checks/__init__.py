"""What makes a CUDA kernel assert, and where it was called. Shared by the recorder and the replay."""
