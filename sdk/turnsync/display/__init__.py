"""Showing the mirror to people. Everything here reads only the public API."""
