"""Scripts behind the Make targets."""
