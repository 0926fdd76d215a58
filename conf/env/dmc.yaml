# DeepMind Control, from states: any domain-task, such as cheetah-run. It needs the dmc extra.
id: cartpole-swingup
suite: dmc
action_repeat: 2
