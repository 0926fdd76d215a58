# Each worker keeps a private copy: the baseline to compare against.
strategy: copy
