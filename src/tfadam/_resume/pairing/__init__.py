"""Which stored tensor fills which parameter: by numbers, by structure, and by the user's names."""
