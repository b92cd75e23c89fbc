"""One module a command, each with a `DESCRIPTION`, `add_arguments(parser)` and `run_command(arguments)`.

Every start-up imports all of them, so each imports its slow dependencies inside `run_command`.
"""
