"""The data that the dashboard's views query."""
