"""List a source's images, and select the reader of each annotation file."""
