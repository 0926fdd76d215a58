# Any Gymnasium id, or module:Id for an env that your own module registers.
id: ???
