"""Vision-language models that write captions, in process or on a server."""
