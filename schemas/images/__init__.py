"""Decoding, orienting and drawing images, and removing their metadata."""
