# Only the console and metrics.jsonl, which every run has.
_target_: null
