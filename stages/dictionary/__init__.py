"""The `dictionary` stage: concepts, their prompts, and the classes that captions mention."""
