"""The checks other than the adversarial one. Each gives one value per image for every score that it reports."""
