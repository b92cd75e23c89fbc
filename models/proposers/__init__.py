"""Class-agnostic box proposers."""
