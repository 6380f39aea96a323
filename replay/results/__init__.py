"""The values that cross packages, and from which every view is drawn."""
