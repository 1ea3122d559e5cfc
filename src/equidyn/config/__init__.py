"""The typed schema of a run's config, composing one, and upgrading a stored one."""
