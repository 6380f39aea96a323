"""The capture format: its typed records, and how they are written, filed and read."""
