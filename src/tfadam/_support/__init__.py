"""Small helpers that know nothing of Adam."""
