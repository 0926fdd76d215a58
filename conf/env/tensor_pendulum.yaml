# Pendulum as tensor arithmetic, for thousands of envs on the learner's device.
id: collectors.envs.tensor_pendulum:TensorPendulum-v0
backend: native
kwargs:
  device: ${device}
