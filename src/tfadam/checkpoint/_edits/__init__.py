"""What each command writes. An edit returns a plan, and never touches its source."""
