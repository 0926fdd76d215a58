# The collector picks the cheapest strategy that is sound for it.
strategy: auto
