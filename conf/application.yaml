# How Hydra itself is set up, for new runs and resumed ones alike.
hydra:
  run:
    dir: outputs/${launch_name:}
  sweep:
    dir: outputs/${launch_name:}-sweep
  # A job writes .hydra/ and its log itself, once it knows that the folder is not another run's.
  output_subdir: null
  job_logging:
    root: null
    handlers: null
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra: {level: INFO}
      hydra_plugins: {level: INFO}
  help:
    app_name: python -m runner
    template: |
      Train a reinforcement-learning agent.

        python -m runner algo=sac env=pendulum collector=multiasync   one run
        python -m runner -m weights=shared,copy seed=0,1,2            a sweep
        python -m runner resume=RUN_DIR                               resume a run
        python -m runner.evaluate RUN_DIR                             score it, or record a video
        python -m runner.report SWEEP_DIR                             compare the runs of a sweep

      == Groups: choose with group=option (a preset for the algo and env loads by itself) ==

      $APP_CONFIG_GROUPS
      == Keys: set with key=value, nested ones as collector.num_envs=16 ==

      $CONFIG
      --config-dir DIR adds your own options; --hydra-help lists the other flags.
