"""The work behind `kvlift bench`, `kvlift doctor` and `kvlift plan`."""
