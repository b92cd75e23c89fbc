"""The training objective of each method."""
