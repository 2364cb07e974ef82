"""The audit of a table whose target comes from several sources."""
