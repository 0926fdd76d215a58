# The workers are Ray actors, here or on the cluster at collector.address.
kind: ray
