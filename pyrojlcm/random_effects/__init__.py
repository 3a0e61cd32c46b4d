"""Random effects: their covariance, and their closed-form marginalization."""
