"""Tokenizers, messages and chat templates."""
