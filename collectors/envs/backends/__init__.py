"""The ways of building and stepping the envs of a recipe, one module each, behind `interface.Backend`."""
