"""Plans and schedules as plain data."""
