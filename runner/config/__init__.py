"""From Hydra's command line and YAML files to frozen dataclasses."""
