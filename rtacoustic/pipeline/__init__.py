"""The processing pipeline, which converts audio blocks to messages."""
