"""How a policy is placed, called and sent to workers."""
