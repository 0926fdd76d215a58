"""The networks that algorithms are made of, each built from the env's spaces."""

capturable = True  # its modules keep to the rules of a graph
