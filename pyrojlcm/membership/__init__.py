"""Class membership: gates, and the rate at which classes switch."""
