"""The `tokenrace` command."""
