"""The steps that propose, classify, fuse and select boxes."""
