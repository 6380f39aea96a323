"""The ways to look into a capture from Python: tables, scans and the debugger."""
