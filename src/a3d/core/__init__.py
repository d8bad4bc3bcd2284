"""What every other package builds on: specs, threats, rows, seeding and the user's classifier."""
