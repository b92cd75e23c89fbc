# Another name for the default recipe, which suits every domain.
extends: default
