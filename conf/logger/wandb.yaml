_target_: runner.tracking.weights_and_biases.WandbLogger
project: ${oc.env:WANDB_PROJECT,onecopy}  # in W&B
entity: null  # null: your default
mode: auto  # online when logged in, otherwise offline; or online, offline, disabled
group: null  # null: the jobs of a sweep share one
tags: []  # of the W&B run
