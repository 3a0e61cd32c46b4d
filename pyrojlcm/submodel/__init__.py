"""The interface of a submodel, and the numerical tools that submodels share."""
