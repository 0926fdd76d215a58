"""The networks that algorithms are made of, each built from the env's spaces."""
