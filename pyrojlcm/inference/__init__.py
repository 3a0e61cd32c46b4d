"""Initialisation, optimisers, curvature and samplers. They use points and densities, never a submodel."""
