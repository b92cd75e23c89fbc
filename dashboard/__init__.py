"""A web application that shows a run, from its files alone."""
