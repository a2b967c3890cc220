"""Prompt encoding and image geometry."""
