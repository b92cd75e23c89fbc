"""LLMDet's caption head and language model."""
