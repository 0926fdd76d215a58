_target_: runner.tracking.weights_and_biases.WandbLogger
project: ${oc.env:WANDB_PROJECT,onecopy}
entity: null
mode: auto  # online when logged in, otherwise offline; or online, offline, disabled
group: null  # null: the jobs of a sweep share one
tags: []
