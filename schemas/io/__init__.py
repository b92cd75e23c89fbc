"""Atomic and bounded file I/O, on local disks and in object storage."""
