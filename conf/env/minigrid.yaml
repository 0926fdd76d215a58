# Any MiniGrid task, seen through the agent's 7x7 view and without its mission. It needs the minigrid extra.
id: DoorKey-5x5
suite: minigrid
wrappers:
  - _target_: minigrid.wrappers.ImgObsWrapper
