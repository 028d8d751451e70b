"""Speaks to other people's tools through their own libraries. The server and the CLI run it."""
