# Event files in the run's tensorboard/ folder. It needs the tensorboard extra.
_target_: runner.tracking.tensor_board.TensorBoardLogger
