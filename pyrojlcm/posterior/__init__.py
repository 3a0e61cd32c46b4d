"""Records of posterior draws: from the samplers, from a variational guide, or from a user's own Pyro inference."""
